--- A rank's index: its tree as text, an entry a line. docs/formats.md gives the grammar, which never changes.
local blocks = require "ddprt.sharded.blocks"
local generator = require "ddprt.ffi.generator"
local header = require "ddprt.safetensors.header"
local paths = require "ddprt.checkpoint.paths"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local together = require "ddprt.checkpoint.together"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local index = {}

local LARGEST_WHOLE = 2 ^ 53

--- A list of whole numbers, as in [2,3].
---@param sizes integer[]
---@return string
function index.format_list(sizes)
  return "[" .. ("%d,"):rep(#sizes):sub(1, -2):format(unpack(sizes)) .. "]"
end

---@param value ddprt.Key
---@return string
local function format_scalar(value)
  if type(value) == "boolean" then return tostring(value) end
  if type(value) == "number" then return "n" .. (value ~= value and "nan" or ("%.17g"):format(value)) end
  return "s" .. value:gsub("[^%w_.-]", function(byte)
    return ("%%%02x"):format(byte:byte())
  end)
end

---@param location ddprt.Location
---@return string
local function format_location(location)
  return ("%d:%d"):format(location.rank, location.offset)
end

--- What follows the kind. An entry has the `members` of its communicator, and the `locations` of its arrays.
---@type table<string, fun(value: any, entry: table): string>
local WRITERS = {
  value = format_scalar,
  string = function(text, entry)
    return ("%d %s"):format(#text, format_location(entry.locations[1]))
  end,
  alias = function(_, entry)
    return tostring(entry.base.number)
  end,
  tensor = function(t, entry)
    return ("%s %s %s %s"):format(
      t:dtype(),
      t:device(),
      index.format_list(t:shape()),
      format_location(entry.locations[1])
    )
  end,
  view = function(t, entry)
    return ("%d %d %s %s"):format(
      entry.base.number,
      entry.offset,
      index.format_list(t:shape()),
      index.format_list(storage.strides(t))
    )
  end,
  sharded = function(value, entry)
    local layout = value._layout
    local words = { layout.dtype, layout.device, index.format_list(layout.shape), layout.dim or 0, entry.members }
    for position, block in ipairs(layout.blocks) do
      local offsets, sizes = index.format_list(block.offsets), index.format_list(block.sizes)
      words[#words + 1] = ("%d %s %s %s"):format(block.rank, offsets, sizes, format_location(entry.locations[position]))
    end
    return table.concat(words, " ")
  end,
  generator = function(value)
    local state = generator.state(value)
    return ("%s %d %d"):format(state.kind, state.key, state.draws)
  end,
  comm = function(group, entry)
    return entry.members .. " " .. (group.wire or "f32")
  end,
}

---@param entries ddprt.Entry[]
---@return string
function index.encode(entries)
  local lines = {}
  for number, entry in ipairs(entries) do
    local writer, parent = WRITERS[entry.kind], entry.parent
    local rest = writer and " " .. writer(entry.value, entry) or ""
    lines[number] = ("%d %s %s%s\n"):format(
      parent and parent.number or 0,
      parent and format_scalar(entry.key) or "-",
      entry.kind,
      rest
    )
  end
  return table.concat(lines)
end

--- Replaces each run of lines that rank 0's index has in the same place with "= COUNT".
---@param text string
---@param first string rank 0's
---@return string
function index.abridge(text, first)
  local lines, same, next_of_first = {}, 0, first:gmatch "[^\n]*\n"
  local function end_run()
    if same > 0 then lines[#lines + 1] = ("= %d\n"):format(same) end
    same = 0
  end
  for line in text:gmatch "[^\n]*\n" do
    if line == next_of_first() then
      same = same + 1
    else
      end_run()
      lines[#lines + 1] = line
    end
  end
  end_run()
  return table.concat(lines)
end

--- An entry as it was read. The fields after `kind` depend on it.
---@class ddprt.Node: ddprt.KeyPath
---@field kind string
---@field text string what follows the kind
---@field [string] any

---@class ddprt.StoredBlock: ddprt.Block
---@field file integer a rank
---@field offset integer

---@param condition any
---@param problem string
---@return any
local function need(condition, problem)
  return condition or error(problem, 0)
end

--- The words of a line, which its methods take in turn.
---@class ddprt.Words
---@field next fun(): string?
---@field manifest ddprt.CheckpointManifest
local Words = {}
Words.__index = Words

---@return string
function Words:any()
  return need(self.next(), "it ends too soon")
end

---@param allowed table<string, any>
---@return string
function Words:one_of(allowed)
  local word = self:any()
  return need(allowed[word] and word, "it has an unknown word")
end

---@param word string?
---@param most number?
---@return integer
local function whole(word, most)
  local number = word and word:find "^%d+$" and tonumber(word)
  return need(number and number <= (most or LARGEST_WHOLE) and number, "a number is out of range")
end

---@param word string
---@return integer[]
function index.parse_list(word)
  local list = {}
  for number in need(word:match "^%[(.*)%]$", "a list has no brackets"):gmatch "[^,]+" do
    list[#list + 1] = whole(number)
  end
  return list
end

---@param ndim integer?
---@return integer[]
function Words:sizes(ndim)
  local sizes = index.parse_list(self:any())
  return need(#sizes <= 8 and #sizes == (ndim or #sizes) and sizes, "it has the wrong number of dimensions")
end

---@param nbytes integer
---@return integer file
---@return integer offset
function Words:location(nbytes)
  local rank, offset = self:any():match "^(.*):(.*)$"
  local file = self.manifest.files[whole(rank, self.manifest.ranks - 1) + 1]
  need(whole(offset) + nbytes <= file.index_offset - file.data_offset, "its data would lie outside its file")
  return whole(rank), whole(offset)
end

---@return string name
---@return integer? size unless it is the world
function Words:members()
  local name, is_listed = self:any(), {}
  if name == "all" or name == "world" then return name, name == "all" and self.manifest.ranks or nil end
  local ranks = index.parse_list(name)
  for _, rank in ipairs(ranks) do
    is_listed[rank] = need(rank < self.manifest.ranks and not is_listed[rank], "a group has a wrong rank")
  end
  return name, need(#ranks > 0 and #ranks, "a group is empty")
end

--- The byte that two hexadecimal digits stand for.
---@param digits string
---@return string
function index.byte_of(digits)
  return string.char(tonumber(digits, 16))
end

local NAMED = { ["true"] = true, ["false"] = false, nnan = 0 / 0, ninf = math.huge, ["n-inf"] = -math.huge }

---@return ddprt.Key
function Words:scalar()
  local word = self:any()
  if NAMED[word] ~= nil then return NAMED[word] end
  if word:find "^s" then return (word:sub(2):gsub("%%(%x%x)", index.byte_of)) end
  local digits = word == "n-0" and "-0.0" or word:sub(2) -- older LuaJIT reads "-0" as 0
  return need(word:find "^n[%d.e+-]+$" and tonumber(digits), "it has no value")
end

local DTYPES = { f32 = true, f16 = true, bf16 = true, i32 = true, i64 = true, u8 = true, f64 = true }
local DEVICES, WIRES = { cpu = true, cuda = true }, { f32 = true, f16 = true, bf16 = true }
local GENERATORS = { shared = true, per_rank = true }

---@param node ddprt.Node
local function read_container(node)
  node.children, node.keys = {}, {}
end

---@type table<string, fun(node: ddprt.Node, words: ddprt.Words)>
local READERS = {
  table = read_container,
  handle = read_container,
  value = function(node, words)
    node.value = words:scalar()
  end,
  string = function(node, words)
    node.nbytes = whole(words:any())
    node.file, node.offset = words:location(node.nbytes)
  end,
  alias = function(node, words)
    node.base = whole(words:any())
  end,
  tensor = function(node, words)
    node.dtype, node.device, node.shape = words:one_of(DTYPES), words:one_of(DEVICES), words:sizes()
    node.file, node.offset = words:location(header.nbytes_of(node.dtype, node.shape) --[[@as integer]])
  end,
  view = function(node, words)
    node.base, node.offset, node.shape = whole(words:any()), whole(words:any()), words:sizes()
    node.strides = words:sizes(#node.shape)
  end,
  sharded = function(node, words)
    node.dtype, node.device, node.shape = words:one_of(DTYPES), words:one_of(DEVICES), words:sizes()
    node.dim, node.blocks = whole(words:any(), #node.shape), {}
    node.members, node.group_size = words:members()
    for rank in words.next do
      local block = { rank = whole(rank, need(node.group_size, "its group is unknown") - 1) }
      block.offsets, block.sizes = words:sizes(#node.shape), words:sizes(#node.shape)
      block.file, block.offset = words:location(header.nbytes_of(node.dtype, block.sizes) --[[@as integer]])
      table.insert(node.blocks, block)
    end
    local problem = blocks.tiling_problem(node.shape, node.blocks)
    need(not problem, problem or "")
  end,
  generator = function(node, words)
    node.state = { kind = words:one_of(GENERATORS), key = whole(words:any()), draws = whole(words:any()) }
  end,
  comm = function(node, words)
    node.members = words:members()
    node.wire = words:one_of(WIRES)
  end,
}

---@param nodes ddprt.Node[]
---@param node ddprt.Node
---@param line string
---@param manifest ddprt.CheckpointManifest
local function read_line(nodes, node, line, manifest)
  local words = setmetatable({ next = line:gmatch "%S+", manifest = manifest }, Words)
  local parent = nodes[whole(words:any(), #nodes)]
  if parent then
    local key = words:scalar()
    need(parent.children and key == key and parent.children[key] == nil, "its key is taken, or is in no table")
    node.parent, node.key, parent.children[key] = parent, key, node
    table.insert(parent.keys, key)
  else
    need(words:any() == "-", "it has a key but no table")
  end
  node.kind, node.text = words:one_of(READERS), line:match "^%S+ %S+ %S+ (.*)" or ""
  READERS[node.kind](node, words)
  need(not words.next(), "more follows its end")
end

---@param nodes ddprt.Node[]
---@param node ddprt.Node
local function link_base(nodes, node)
  local base = need(nodes[node.base], "it refers to no entry")
  node.base = base
  if node.kind == "alias" then return need(base.kind ~= "alias", "it refers to an alias") end
  need(base.kind == "tensor", "it is a view of no tensor")
  local last = node.offset
  for dim, size in ipairs(node.shape) do
    last = last + (size - 1) * node.strides[dim]
  end
  need(tensor.count_of(node.shape) > 0 and last < tensor.count_of(base.shape), "it lies outside its tensor")
  node.dtype, node.device = base.dtype, base.device
end

--- Reads and checks an index, and returns its entries. The first is the root.
---@param path string of its file
---@param text string
---@param first string[] the lines of rank 0's
---@param manifest ddprt.CheckpointManifest
---@return ddprt.Node[]
function index.decode(path, text, first, manifest)
  local nodes, node = {}, {}
  local function add(line)
    node = {}
    read_line(nodes, node, need(line, "rank 0's index has no such line"), manifest)
    nodes[#nodes + 1] = node
  end
  local ok, problem = pcall(function()
    need(text:sub(-1) == "\n", "it is cut short")
    for line in text:gmatch "([^\n]*)\n" do
      local count = line:match "^= (%d+)$"
      for _ = 1, count and whole(count) or 1 do
        add(not count and line or first[#nodes + 1])
      end
    end
    need(nodes[1], "it is empty")
    for _, each in ipairs(nodes) do
      node = each
      if node.base then link_base(nodes, node) end
    end
  end)
  if not ok then together.damaged("%s is damaged: its index is wrong at %s: %s", path, paths.of(node), problem) end
  return nodes
end

return index
