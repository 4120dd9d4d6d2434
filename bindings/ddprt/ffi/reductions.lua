--- A tensor's sums, extremes, norms and deviations: of all of it, along dimensions or by block. And its products.
local bit = require "bit"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local tiles = require "ddprt.ffi.tiles"

local C, try = library.C, library.try

---@class ddprt.Reducing
---@field out? ddprt.Tensor
---@field dim? ddprt.Dims
---@field keepdim? boolean
---@field block? integer
---@field accumulate? boolean for `sum`
---@field correction? number for `var` and `std`

--- Without `dim` or `block` these give a number; with `out`, they fill that and return it, and do not wait.
---@class ddprt.Tensor
---@field mean fun(self: ddprt.Tensor, options: ddprt.Reducing?): any
---@field min fun(self: ddprt.Tensor, options: ddprt.Reducing?): any
---@field max fun(self: ddprt.Tensor, options: ddprt.Reducing?): any
---@field var fun(self: ddprt.Tensor, options: ddprt.Reducing?): any
---@field std fun(self: ddprt.Tensor, options: ddprt.Reducing?): any
local Tensor = tensor.methods

local OUT, FLAG = { kind = tensor.kind }, { kind = check.boolean, default = false }
local ALL_DIMS = 2 ^ tensor.MOST_DIMS - 1

--- The reductions that take a whole tensor of any dtype.
local STATISTICS = {
  sum = C.DDPRT_STAT_SUM,
  mean = C.DDPRT_STAT_MEAN,
  min = C.DDPRT_STAT_MIN,
  max = C.DDPRT_STAT_MAX,
  norm = C.DDPRT_STAT_NORM,
  dot = C.DDPRT_STAT_DOT,
}
local OPS = {}
for _, name in ipairs { "sum", "mean", "min", "max", "norm", "var", "std" } do
  OPS[name] = C["DDPRT_REDUCE_" .. name:upper()]
end

---@param what string
---@param self ddprt.Tensor
---@param out ddprt.Tensor?
---@param parameter number
---@param other ddprt.Tensor?
---@return any
local function of_all(what, self, out, parameter, other)
  local result = out or tensor.empty({}, "f64", self:device())
  if STATISTICS[what] then
    try(what, C.ddprt_fusable_statistic(result, STATISTICS[what], self, other, parameter))
  else
    try(what, C.ddprt_tensor_reduce(result, OPS[what], self, ALL_DIMS, parameter))
  end
  if out then return out end
  if task.current.fusion then task.current.fusion:settle(true) end
  local number = result:item()
  result:close()
  return number
end

---@param shape integer[]
---@return integer[]
local function squeezed(shape)
  local sizes = {}
  for _, size in ipairs(shape) do
    if size ~= 1 then sizes[#sizes + 1] = size end
  end
  return sizes
end

--- C compares only the counts, which would let a transposed `out` through.
---@param what string
---@param given integer[] the shape of `out`
---@param shape integer[] of the result
local function expect_layout(what, given, shape)
  local a, b = squeezed(given), squeezed(shape)
  if #a > 1 and #b > 1 and table.concat(a, " ") ~= table.concat(b, " ") then
    local format = "%s: the result has shape %s, but `out` has shape %s"
    blame.raise(format, what, tensor.show_shape(shape), tensor.show_shape(given))
  end
end

---@param what string
---@param self ddprt.Tensor
---@param chosen ddprt.Reducing
---@param parameter number
---@return ddprt.Tensor
local function along(what, self, chosen, parameter)
  local dims, shape = tiles.c_dims(what, self, chosen.dim), {}
  for dim, size in ipairs(self:shape()) do
    local is_kept = bit.band(dims, 2 ^ (dim - 1)) == 0
    if is_kept or chosen.keepdim then shape[#shape + 1] = is_kept and size or 1 end
  end
  local out = chosen.out or tensor.empty(shape, "f32", self:device(), what)
  if what == "sum" and type(chosen.dim) == "number" and (tensor.is_float(self) or chosen.accumulate) then
    try(what, C.ddprt_tensor_sum_along(out, self, tensor.c_dim(what, self, chosen.dim), chosen.accumulate))
  else
    if chosen.out then expect_layout(what, out:shape(), shape) end
    try(what, C.ddprt_tensor_reduce(out, OPS[what], self, dims, parameter))
  end
  return out
end

--- The whole blocks are the rows of a matrix, and a shorter last one is reduced by itself.
---@param what string
---@param self ddprt.Tensor
---@param chosen ddprt.Reducing
---@param parameter number
---@return ddprt.Tensor
local function by_block(what, self, chosen, parameter)
  local count, out = self:numel(), chosen.out
  local block = math.max(1, math.min(chosen.block or 1, count))
  local whole, blocks = math.floor(count / block), math.ceil(count / block)
  if out and out:numel() ~= blocks then
    blame.raise("%s: `out` must have %d elements, but has shape %s", what, blocks, tensor.show_shape(out:shape()))
  end
  local flat = C.ddprt_tensor_is_contiguous(self) and self:view(count) or self:clone():view(count)
  local results = tensor.empty(blocks, "f32", self:device(), what)
  local rows = flat:narrow(1, 0, whole * block):view(whole, block)
  try(what, C.ddprt_tensor_reduce(results:narrow(1, 0, whole), OPS[what], rows, 2, parameter))
  if whole < blocks then
    local rest = flat:narrow(1, whole * block, count % block)
    try(what, C.ddprt_tensor_reduce(results:narrow(1, whole, 1), OPS[what], rest, 1, parameter))
  end
  return out and out:copy(results) or results
end

---@param what string
---@param self ddprt.Tensor
---@param chosen ddprt.Reducing
---@param parameter number
---@return any
local function reduce(what, self, chosen, parameter)
  if chosen.dim and chosen.block then blame.raise("%s takes dim or block, and not both", what) end
  if chosen.keepdim and not chosen.dim then blame.raise("%s: keepdim needs dim", what) end
  if chosen.dim then return along(what, self, chosen, parameter) end
  if chosen.block then return by_block(what, self, chosen, parameter) end
  return of_all(what, self, chosen.out, parameter)
end

---@param more table<string, ddprt.Option>
---@return table<string, ddprt.Option>
local function options_with(more)
  more.out, more.dim, more.keepdim, more.block = OUT, tiles.DIMS, FLAG, { kind = check.count }
  return more
end

local REDUCING, SUMMING = options_with {}, options_with { accumulate = FLAG }
local SPREAD = options_with { correction = { kind = check.not_negative, default = 1 } }

for name, declared in pairs { mean = REDUCING, min = REDUCING, max = REDUCING, var = SPREAD, std = SPREAD } do
  Tensor[name] = function(self, options)
    local chosen = check.options(name, options, declared)
    return reduce(name, self, chosen, chosen.correction or 0)
  end
end

---@param options ddprt.Reducing?
---@return any
function Tensor:sum(options)
  local chosen = check.options("sum", options, SUMMING)
  if chosen.accumulate and not (type(chosen.dim) == "number" and chosen.out) then
    blame.raise "sum: accumulate needs dim and out, and only one dimension"
  end
  return reduce("sum", self, chosen, 0)
end

--- The p-norm, by default 2. `math.huge` gives the largest magnitude, and 0 counts the elements that are not zero.
---@param p number?
---@param options ddprt.Reducing?
---@return any
function Tensor:norm(p, options)
  check.value("norm: p", p == nil and 2 or p, check.number)
  return reduce("norm", self, check.options("norm", options, REDUCING), p or 2)
end

local INTO = { out = OUT }

---@param other ddprt.Tensor
---@param options ddprt.Into?
---@return any
function Tensor:dot(other, options)
  check.value("dot: the operand", other, tensor.kind)
  return of_all("dot", self, check.options("dot", options, INTO).out, 0, other)
end

local PRODUCT = {
  out = OUT,
  alpha = { kind = check.number, default = 1 },
  beta = { kind = check.number, default = 0 },
  reproducible = { kind = check.boolean },
  symmetric = { kind = check.boolean },
}

--- The matrix product, where either side may be a batch: `out = alpha * self * other + beta * out`. With
--- `symmetric`, its upper triangle is a copy of the lower one.
---@param other ddprt.Tensor
---@param options? { out: ddprt.Tensor?, alpha: number?, beta: number?, reproducible: boolean?, symmetric: boolean? }
---@return ddprt.Tensor
function Tensor:matmul(other, options)
  check.value("matmul: the operand", other, tensor.kind)
  local chosen = check.options("matmul", options, PRODUCT)
  local out = chosen.out
  if not out then
    if chosen.beta ~= 0 then blame.raise "matmul: beta needs out" end
    local left, right = self:shape(), other:shape()
    local shape = #left >= #right and left or right
    if #left >= 2 and #right >= 2 and left[#left] == right[#right - 1] then
      shape[#shape - 1], shape[#shape] = left[#left - 1], right[#right]
    else
      shape = {} -- C explains the mismatch
    end
    out = tensor.empty(shape, self:dtype(), self:device(), "matmul")
  end
  if chosen.reproducible or chosen.symmetric then
    local is_symmetric = chosen.symmetric == true
    try("matmul", C.ddprt_tensor_reproducible_matmul(out, self, other, chosen.alpha, chosen.beta, is_symmetric))
  else
    try("matmul", C.ddprt_tensor_matmul(out, self, other, chosen.alpha, chosen.beta))
  end
  return out
end
