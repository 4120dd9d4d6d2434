--- Which parameters Dion factors, and where a bucket's factors lie: all P in one flat tensor, and all R in another. A
--- factor is stored transposed, with a row for each of its columns. Other parameters' gradients travel among the P.
local ddprt = require "ddprt"

local factors = {}

--- A parameter as a matrix with no more columns than rows, or if it is not factored, as a column of rank 0.
---@param options { fraction: number, hidden: ddprt.Selector? }
---@param name string
---@param shape integer[]
---@param role ddprt.ParameterRole?
---@return ddprt.LowRankPart
function factors.part(options, name, shape, role)
  local count, is_hidden = 1, role ~= "embedding"
  for _, side in ipairs(shape) do
    count = count * side
  end
  if options.hidden then is_hidden = ddprt.picks(options.hidden, name, shape, role) end
  if not is_hidden or #shape < 2 or count == 0 then return { rows = count, columns = 1, rank = 0 } end
  local columns = math.min(shape[1], count / shape[1])
  return { rows = count / columns, columns = columns, rank = math.ceil(options.fraction * columns) }
end

---@alias ddprt.FactorLayout { parts: ddprt.LowRankPart[], others: string[], plan: ddprt.LowRank }

---@param bucket ddprt.Bucket
---@param options table
---@return ddprt.FactorLayout
function factors.lay_out(bucket, options)
  local names, roles, parts, others = bucket:names(), bucket:roles(), {}, {}
  for index, gradient in ipairs(bucket:gradients()) do
    parts[index] = factors.part(options, names[index], gradient:shape(), roles[names[index]])
    if parts[index].rank == 0 then table.insert(others, names[index]) end
  end
  local plan = ddprt.compress.low_rank(parts, { device = bucket:buffer():device() })
  return { parts = parts, others = others, plan = plan }
end

--- `g` and `w` are its gradient and weights, as fan_out x fan_in.
---@alias ddprt.Factored { name: string, g: ddprt.Tensor, w: ddprt.Tensor, p: ddprt.Tensor, r: ddprt.Tensor }

--- Makes a step's factors, of zeros. Matrices that no rank used are left out of the list.
---@param bucket ddprt.Bucket
---@param layout ddprt.FactorLayout
---@return { p: ddprt.Tensor, r: ddprt.Tensor } all
---@return ddprt.Factored[] matrices
---@return { g: ddprt.Tensor, p: ddprt.Tensor }[] others
function factors.new(bucket, layout)
  local names, gradients, weights, unused = bucket:names(), bucket:gradients(), bucket:parameters(), bucket:unused()
  local on = { device = bucket:buffer():device() }
  local all = { p = ddprt.zeros(layout.plan.p_count, on), r = ddprt.zeros(layout.plan.q_count, on) }
  local matrices, others, p_offset, r_offset = {}, {}, 0, 0
  for index, part in ipairs(layout.parts) do
    local name, g, rank = names[index], gradients[index], part.rank
    local p = all.p:narrow(1, p_offset, math.max(rank, 1) * part.rows)
    if rank == 0 then
      table.insert(others, { g = g, p = p })
    elseif not unused[name] then
      local r, shape = all.r:narrow(1, r_offset, rank * part.columns):view(rank, -1), { g:shape(1), -1 }
      table.insert(
        matrices,
        { name = name, g = g:view(shape), w = weights[index]:view(shape), p = p:view(rank, -1), r = r }
      )
    end
    p_offset, r_offset = p_offset + p:numel(), r_offset + rank * part.columns
  end
  return all, matrices, others
end

return factors
