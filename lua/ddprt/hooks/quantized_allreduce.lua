--- An all-reduce in 4 or 8 bits, as an all-to-all and an all-gather (Wang et al., 2023, ZeRO++). Each rank owns a shard
--- of the buffer, and averages it in f32. So a value is rounded twice, however many ranks there are.
local ddprt = require "ddprt"
local check, encode, decode = ddprt.check, ddprt.compress.scaled_encode, ddprt.compress.scaled_decode

local IS_FORMAT = { int4 = true, int8 = true, mxfp8 = true, mxfp4 = true }
local FORMAT = check.kind("int4, int8, mxfp8 or mxfp4", function(format)
  return IS_FORMAT[format] == true
end)
local BLOCK = check.number("a whole number from 1 to 16777216", function(block)
  return check.count.test(block) and block <= 2 ^ 24
end)

--- The runtime takes the ranks' mean residual to be all that is owed, when it masks, settles or resumes one. So between
--- rounds the owner's residual also lies in the sender's, `ranks` times over. The bound keeps that finite.
local deposit = ddprt.fuse(function(residual, owners, ranks)
  return residual:add(owners:clamp(-2 ^ 126 / ranks, 2 ^ 126 / ranks), ranks)
end)

--- The owner's residual starts from zero whenever the shard may hold other scalars than before. That loses nothing: the
--- deposit then travels with the sender's residual.
---@param bucket ddprt.Bucket
---@param size integer of the longest shard
---@return ddprt.Tensor
local function owners_residual(bucket, size)
  local state, buffer, ranks = bucket:state(), bucket:buffer(), ddprt.world().size
  -- Groups may differ in size, but a resume on another rank count needs one shape on all ranks.
  if bucket:comm().size < ranks then size = buffer:numel() end
  if bucket:is_packed() or state.ranks ~= ranks or state.owners:numel() ~= size then
    state.owners, state.ranks = ddprt.zeros(size, { device = buffer:device() }), ranks
  end
  return state.owners
end

---@param bucket ddprt.Bucket
---@param buffer ddprt.Tensor f32
---@param options { format: string, block: integer, error_feedback: boolean }
local function average(bucket, buffer, options)
  local comm, count = bucket:comm(), buffer:numel()
  local format, block = options.format, math.max(1, math.min(options.block, count))
  local codec, rows = { format = format, block = block }, math.ceil(count / block / comm.size)
  local first = math.min(count, comm.rank * rows * block)
  local length = math.min(rows * block, count - first)
  local shard, residual, owners = buffer:narrow(1, first, length), nil, nil
  if options.error_feedback then
    residual, owners = bucket:residual(), owners_residual(bucket, rows * block):narrow(1, 0, length)
    shard:sub(owners, comm.size) -- takes the deposit out again
  end

  local payload = encode(buffer, { format = format, block = block, rows = comm.size * rows, residual = residual })
  local received = comm:alltoall(payload)
  local by_sender = received:view(comm.size, rows, payload:shape(2))
  decode(shard, by_sender, codec)
  local mean = encode(shard, { format = format, block = block, rows = rows, residual = owners })
  bucket:sent(function() -- the owner also answers for its rounding of the mean
    local sent = decode(ddprt.zeros_like(buffer), payload, codec)
    deposit(sent:narrow(1, first, length), decode(ddprt.zeros_like(shard), mean, codec):sub(shard), comm.size)
    return sent
  end)
  decode(buffer, comm:allgather(mean, { out = payload }), codec)

  if residual then deposit(residual:narrow(1, first, length), owners, comm.size):close() end
  for _, scratch in ipairs { shard, payload, received, by_sender, mean, owners } do
    scratch:close()
  end
end

return ddprt.hook {
  name = "quantized_allreduce",
  help = "an all-reduce in 4 or 8 bits a value, whose traffic does not grow with the ranks",
  options = {
    format = { default = "int4", kind = FORMAT, help = "how a value is coded" },
    block = { default = 32, kind = BLOCK, help = "values that share a scale" },
    error_feedback = { default = false, help = "add what both roundings lost to the next round" },
  },
  make = function(options)
    return function(bucket)
      local buffer = bucket:buffer()
      if buffer:dtype() ~= "f32" then buffer = buffer:to "f32" end
      average(bucket, buffer, options)
      bucket:set_buffer(buffer)
    end
  end,
}
