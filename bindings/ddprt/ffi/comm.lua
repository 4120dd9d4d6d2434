--- Communicators. All of a communicator's ranks make the same calls in the same order, except for sends and receives.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local collective = require "ddprt.ffi.collective"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local C, try = library.C, library.try
local start, deliver = collective.start, collective.deliver

---@alias ddprt.Reduction "sum"|"mean"|"product"|"min"|"max"

---@class ddprt.Comm
---@field rank integer from 0
---@field size integer
---@field package handle ffi.cdata*
---@field package parts table<string, ddprt.Comm|false>
local Comm = {}
Comm.__index = check.strict("a communicator", Comm)

local comm = {}

comm.kind = check.kind("a communicator", function(value)
  return getmetatable(value) == Comm
end)

local REDUCTION_NAMES = { "sum", "mean", "product", "min", "max" }
local REDUCTIONS, REDUCTION = library.constants(REDUCTION_NAMES), check.one_of(REDUCTION_NAMES)
local RANK = check.whole_between(-2 ^ 31, 2 ^ 31 - 1, "a rank")

---@param handle ffi.cdata*
---@return ddprt.Comm
local function wrap(handle)
  local fields = { handle = handle, rank = C.ddprt_comm_rank(handle), size = C.ddprt_comm_size(handle), parts = {} }
  return setmetatable(fields, Comm)
end

---@type ddprt.Comm?
local world

--- The communicator of all ranks.
---@return ddprt.Comm
function comm.world()
  world = world or wrap(job.world())
  return world
end

--- Checks what most collectives take, and returns whether the call is asynchronous.
---@param what string
---@param self any
---@param t any
---@param options any
---@return boolean?
local function begin(what, self, t, options)
  check.self(self, Comm, what)
  if not tensor.is(t) then blame.raise("%s needs a tensor, not %s", what, check.show(t)) end
  return options ~= nil and check.options(what, options, collective.options).async
end

---@param what string
---@param op any
---@return integer
local function reduction(what, op)
  return REDUCTIONS[op] or check.value(what .. ": the reduction", op, REDUCTION)
end

---@param t ddprt.Tensor
---@return ddprt.Tensor
local function contiguous(t)
  return C.ddprt_tensor_is_contiguous(t) and t or t:clone()
end

---@param shapes integer[][]
---@return any counts for C
---@return integer total
local function counts_of(shapes)
  local counts, total = library.new("size_t[?]", #shapes), 0
  for index, shape in ipairs(shapes) do
    local count = tensor.count_of(shape)
    counts[index - 1], total = count, total + count
  end
  return counts, total
end

--- Views of a flat tensor's consecutive parts.
---@param flat ddprt.Tensor
---@param shapes integer[][]
---@return ddprt.Tensor[]
function comm.split_flat(flat, shapes)
  local parts, offset = {}, 0
  for index, shape in ipairs(shapes) do
    local count = tensor.count_of(shape)
    parts[index], offset = flat:narrow(1, offset, count):view(shape), offset + count
  end
  return parts
end

--- A new flat tensor of all the parts' elements.
---@param parts ddprt.Tensor[]
---@param dtype string
---@param on string
---@return ddprt.Tensor flat
---@return integer[][] shapes
function comm.join_flat(parts, dtype, on)
  local shapes = {}
  for index, part in ipairs(parts) do
    shapes[index] = part:shape()
  end
  local flat = tensor.empty(select(2, counts_of(shapes)), dtype, on)
  for index, view in ipairs(comm.split_flat(flat, shapes)) do
    view:copy(parts[index])
  end
  return flat, shapes
end

--- Tells rank r - 1 the shape `shapes[r]`, and returns what each rank told this one.
---@param self ddprt.Comm
---@param subject string
---@param shapes integer[][]
---@return integer[][]
local function trade_shapes(self, subject, shapes)
  local width = C.DDPRT_MAX_DIMS + 1
  local told, heard = tensor.empty({ self.size, width }, "i64", "cpu"), tensor.empty({ self.size, width }, "i64", "cpu")
  local fields, counts = tensor.address(told:fill(0)), library.new("size_t[?]", self.size, width)
  for index, shape in ipairs(shapes) do
    fields[(index - 1) * width] = #shape
    for dim, size in ipairs(shape) do
      fields[(index - 1) * width + dim] = size
    end
  end
  start(
    subject,
    { text = subject, is_overhead = true },
    C.ddprt_comm_alltoall,
    self.handle,
    heard,
    counts,
    told,
    counts
  ):wait()
  local result = heard:totable()
  for index, row in ipairs(result) do
    result[index] = { unpack(row, 2, row[1] + 1) }
  end
  return result
end

--- The runtime's own all-reduce, which is no payload.
---@param self ddprt.Comm
---@param purpose string
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param async boolean?
---@return any
function comm.overhead_allreduce(self, purpose, t, op, async)
  local subject = { text = purpose, is_overhead = true }
  return deliver(start(purpose, subject, C.ddprt_comm_allreduce, self.handle, t, REDUCTIONS[op]), async, t)
end

--- The runtime's own broadcast from rank 0, which is no payload.
---@param self ddprt.Comm
---@param purpose string
---@param t ddprt.Tensor
---@return ddprt.Tensor
function comm.overhead_broadcast(self, purpose, t)
  return deliver(
    start(purpose, { text = purpose, is_overhead = true }, C.ddprt_comm_broadcast, self.handle, t, 0),
    false,
    t
  )
end

--- The built-in C hook.
---@param self ddprt.Comm
---@param buffer ddprt.Tensor
function comm.hook_allreduce(self, buffer)
  start("allreduce", nil, C.ddprt_hook_allreduce, self.handle, buffer):wait()
end

--- Replaces `t` on every rank with the reduction of all ranks'.
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:allreduce(t, op, options)
  local async = begin("allreduce", self, t, options)
  return deliver(start("allreduce", nil, C.ddprt_comm_allreduce, self.handle, t, reduction("allreduce", op)), async, t)
end

--- Replaces `t` on `root` alone.
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param root integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:reduce(t, op, root, options)
  local async, number = begin("reduce", self, t, options), reduction("reduce", op)
  check.value("reduce: the root", root, RANK)
  return deliver(start("reduce", nil, C.ddprt_comm_reduce, self.handle, t, number, root), async, t)
end

---@param t ddprt.Tensor
---@param root integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:broadcast(t, root, options)
  local async = begin("broadcast", self, t, options)
  check.value("broadcast: the root", root, RANK)
  return deliver(start("broadcast", nil, C.ddprt_comm_broadcast, self.handle, t, root), async, t)
end

local GATHER = { async = collective.options.async, exact = collective.options.exact, equal = { kind = check.boolean } }

--- Returns a list of every rank's tensor, rank 0's first. They may differ in shape, and be empty. `equal` promises that
--- they do not, which saves a round trip.
---@param t ddprt.Tensor
---@param options? { async: boolean?, exact: boolean?, equal: boolean? }
---@return any
function Comm:allgather(t, options)
  begin("allgather", self, t)
  local chosen, shapes = check.options("allgather", options, GATHER), {}
  for index = 1, self.size do
    shapes[index] = shapes[1] or t:shape()
  end
  if not chosen.equal then shapes = trade_shapes(self, "allgather of " .. t:dtype(), shapes) end
  local counts, total = counts_of(shapes)
  local all = tensor.empty(total, t:dtype(), t:device(), "allgather")
  local handle = start("allgather", nil, C.ddprt_comm_allgather, self.handle, all, contiguous(t), counts)
  return deliver(handle, chosen.async, comm.split_flat(all, shapes))
end

--- The shapes of `t` cut along its first dimension into a block a rank; the first ranks get any extra rows.
---@param what string
---@param self ddprt.Comm
---@param t ddprt.Tensor
---@return integer[][]
local function blocks_of(what, self, t)
  local shapes = {}
  for index = 1, self.size do
    local shape = t:shape()
    if #shape == 0 then blame.raise("%s: the tensor has no dimension to split", what) end
    shape[1] = math.floor(shape[1] / self.size) + (index <= shape[1] % self.size and 1 or 0)
    shapes[index] = shape
  end
  return shapes
end

--- Reduces `t`, and returns a new tensor of this rank's block of the result's first dimension.
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param options ddprt.CollectiveOptions?
---@return any
function Comm:reduce_scatter(t, op, options)
  local async, number = begin("reduce_scatter", self, t, options), reduction("reduce_scatter", op)
  local shapes = blocks_of("reduce_scatter", self, t)
  local mine, counts = tensor.empty(shapes[self.rank + 1], t:dtype(), t:device()), counts_of(shapes)
  local handle =
    start("reduce_scatter", nil, C.ddprt_comm_reduce_scatter, self.handle, mine, contiguous(t), counts, number)
  return deliver(handle, async, mine)
end

---@param self ddprt.Comm
---@param parts ddprt.Tensor[]
---@param options ddprt.CollectiveOptions?
---@return any
local function alltoall_of_list(self, parts, options)
  local async = begin("alltoall", self, parts[1], options)
  if #parts ~= self.size then blame.raise("alltoall needs a tensor for each of %d ranks, not %d", self.size, #parts) end
  for index = 2, #parts do
    begin("alltoall", self, parts[index])
    if parts[index]:dtype() ~= parts[1]:dtype() then blame.raise "alltoall: the tensors must have one dtype" end
  end
  local sent, sent_shapes = comm.join_flat(parts, parts[1]:dtype(), parts[1]:device())
  local shapes = trade_shapes(self, "alltoall of a list of " .. sent:dtype(), sent_shapes)
  local counts, total = counts_of(shapes)
  local received = tensor.empty(total, sent:dtype(), sent:device(), "alltoall")
  local handle =
    start("alltoall", nil, C.ddprt_comm_alltoall, self.handle, received, counts, sent, (counts_of(sent_shapes)))
  return deliver(handle, async, comm.split_flat(received, shapes))
end

--- Sends each rank its block of `t`'s first dimension, and returns a new tensor of the blocks that they sent this one.
--- Given a list with a tensor of any shape for each rank, it returns such a list.
---@param t ddprt.Tensor|ddprt.Tensor[]
---@param options ddprt.CollectiveOptions?
---@return any
function Comm:alltoall(t, options)
  if type(t) == "table" then return alltoall_of_list(self, t, options) end
  local async = begin("alltoall", self, t, options)
  local counts = counts_of(blocks_of("alltoall", self, t))
  if t:shape(1) % self.size ~= 0 then
    blame.raise("alltoall: %d rows do not split evenly among %d ranks: give a list of tensors", t:shape(1), self.size)
  end
  local received, subject = tensor.empty_like(t), { text = ("alltoall of %d %s"):format(t:numel(), t:dtype()) }
  return deliver(
    start("alltoall", subject, C.ddprt_comm_alltoall, self.handle, received, counts, contiguous(t), counts),
    async,
    received
  )
end

--- Is done when rank `to` has received it. Where all ranks send first, use `async` or `sendrecv`.
---@param t ddprt.Tensor
---@param to integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:send(t, to, options)
  local async = begin("send", self, t, options)
  check.value("send: the receiver", to, RANK)
  return deliver(start("send", nil, C.ddprt_comm_sendrecv, self.handle, nil, 0, contiguous(t), to), async, t)
end

--- Fills `t`, which must have the dtype and count of what is sent.
---@param t ddprt.Tensor
---@param from integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:recv(t, from, options)
  local async = begin("recv", self, t, options)
  check.value("recv: the sender", from, RANK)
  return deliver(start("recv", nil, C.ddprt_comm_sendrecv, self.handle, t, from, nil, 0), async, t)
end

--- Sends `sent` to rank `to` while it fills `received`, which may be the same tensor, from rank `from`.
---@param sent ddprt.Tensor
---@param to integer
---@param received ddprt.Tensor
---@param from integer
---@param options ddprt.CollectiveOptions?
---@return any received
function Comm:sendrecv(sent, to, received, from, options)
  local async = begin("sendrecv", self, sent, options)
  check.value("sendrecv: the receiver", to, RANK)
  check.value("sendrecv: what it fills", received, tensor.kind)
  check.value("sendrecv: the sender", from, RANK)
  sent = rawequal(sent, received) and sent:clone() or contiguous(sent)
  return deliver(start("sendrecv", nil, C.ddprt_comm_sendrecv, self.handle, received, from, sent, to), async, received)
end

---@param options ddprt.CollectiveOptions?
---@return any
function Comm:barrier(options)
  check.self(self, Comm, "barrier")
  local async = check.options("barrier", options, collective.options).async
  return deliver(start("barrier", nil, C.ddprt_comm_barrier, self.handle), async)
end

--- Returns a new table of the ranks' mean of each entry, a number or a tensor, for the price of one collective.
---@param entries table<string, number|ddprt.Tensor>
---@param options ddprt.CollectiveOptions?
---@return any
function Comm:reduce_dict(entries, options)
  check.self(self, Comm, "reduce_dict")
  local async = check.options("reduce_dict", options, collective.options).async
  local names = check.sorted_keys(check.value("reduce_dict: the argument", entries, check.table))
  local parts, is_number, described, dtype, on = {}, {}, {}, "f32", "cpu"
  for index, name in ipairs(names) do
    check.value("reduce_dict: each key", name, check.either(check.string, check.number))
    local entry = check.value("reduce_dict: " .. name, entries[name], check.either(check.number, tensor.kind))
    is_number[index] = type(entry) == "number"
    local part = is_number[index] and values.from_lists(entry, "f64", "cpu") or entry --[[@as ddprt.Tensor]]
    if not tensor.is_float(part) then dtype = "f64" end -- so that counts stay exact
    if part:device() ~= "cpu" then on = part:device() end
    parts[index], described[index] = part, name .. (is_number[index] and "" or " " .. tensor.show_shape(part:shape()))
  end
  local flat, shapes = comm.join_flat(parts, dtype, on)
  local subject = { text = ("reduce_dict of {%s} as %s"):format(table.concat(described, ", "), dtype) }
  local handle = start("reduce_dict", subject, C.ddprt_comm_allreduce, self.handle, flat, REDUCTIONS.mean)
  return deliver(handle, async, {}, function(means)
    for index, mean in ipairs(comm.split_flat(flat, shapes)) do
      local part = parts[index]
      means[names[index]] = is_number[index] and mean:item()
        or mean:to { dtype = tensor.is_float(part) and part:dtype() or "f32", device = part:device() }
    end
    return means
  end)
end

local part_slot = library.new "ddprt_comm *[1]"

--- Trades each rank's colour and key, and returns them by rank. Equal answers give the same communicators again, so a
--- hook may ask for its group at every step.
---@param self ddprt.Comm
---@param what string
---@param color integer
---@param key integer
---@return ddprt.Comm?
---@return integer[][] choices
local function split(self, what, color, key)
  local table_of_choices = tensor.empty({ self.size, 2 }, "i64", "cpu"):fill(0)
  table_of_choices:narrow(1, self.rank, 1):copy(values.from_lists({ color, key }, "i64", "cpu"))
  local plan = values.to_bytes(comm.overhead_allreduce(self, what, table_of_choices, "sum"))
  if self.parts[plan] == nil then
    collective.announce { text = what, is_overhead = true }
    try(what, C.ddprt_comm_split(part_slot, self.handle, color, key))
    self.parts[plan] = part_slot[0] ~= nil and wrap(part_slot[0])
  end
  return self.parts[plan] or nil, table_of_choices:totable()
end

--- Returns the communicator of the ranks that gave the same `color`, in their order here; nil for nil.
---@param color integer?
---@return ddprt.Comm?
function Comm:split(color)
  check.self(self, Comm, "split")
  if color ~= nil then check.value("split: the color", color, check.whole_between(0, 2 ^ 31 - 1)) end
  return (split(self, "split", color or -1, self.rank))
end

--- Returns the communicator of `ranks`, in that order; nil on the others. Every rank calls it, each member of a group
--- with the same list.
---@param ranks integer[]
---@return ddprt.Comm?
function Comm:group(ranks)
  check.self(self, Comm, "group")
  local places = {}
  for index = 1, #check.value("group: the ranks", ranks, check.table) do
    local rank = check.value("group: each rank", ranks[index], check.whole_between(0, self.size - 1))
    if places[rank] then blame.raise("group: rank %d is listed twice", rank) end
    places[rank] = index
  end
  if #ranks == 0 then blame.raise "group needs a list of ranks" end
  local part, choices = split(self, "group", places[self.rank] and ranks[1] or -1, places[self.rank] or 0)
  for rank = 0, part and self.size - 1 or -1 do
    local color, place = unpack(choices[rank + 1])
    if (color == ranks[1] and place or nil) ~= places[rank] then
      blame.raise("group: this rank listed {%s}, but rank %d listed another group", table.concat(ranks, ", "), rank)
    end
  end
  return part
end

return comm
