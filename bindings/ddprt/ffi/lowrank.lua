--- PowerSGD's fused passes, each of which covers all the matrices of a flat buffer.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local device = require "ddprt.ffi.device"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

---@class ddprt.LowRankPart
---@field rows integer
---@field columns integer
---@field rank integer 0 sends the values as they are, in P
---@field count? integer values in the buffer, if zeros pad the matrix

--- A factor is a flat f32 tensor that holds each part's columns in turn.
---@class ddprt.LowRank
---@field p_count integer
---@field q_count integer
---@field package _handle ffi.cdata*
local LowRank = {}
LowRank.__index = check.strict("a low-rank plan", LowRank)

local WHOLE = { kind = check.whole }
local PART = { rows = WHOLE, columns = WHOLE, rank = WHOLE, count = WHOLE }
local slot = library.new "ddprt_lowrank *[1]"

--- Checks a pass's arguments, of which only the residual may be nil.
---@param what string
---@param residual any
---@param ... any
local function expect(what, residual, ...)
  for index = 1, select("#", ...) do
    if not tensor.is((select(index, ...))) then
      blame.raise("%s needs tensors, not %s", what, check.show((select(index, ...))))
    end
  end
  if residual ~= nil then check.value(what .. ": the residual", residual, tensor.kind) end
end

--- Columns that are zero or dependent are drawn from `seed`, so a Q of zeros comes back random.
---@class ddprt.LowRank
---@field orthonormalize_p fun(self: ddprt.LowRank, p: ddprt.Tensor, seed: integer?): ddprt.Tensor
---@field orthonormalize_q fun(self: ddprt.LowRank, q: ddprt.Tensor, seed: integer?): ddprt.Tensor
for name, which in pairs { orthonormalize_p = C.DDPRT_FACTOR_P, orthonormalize_q = C.DDPRT_FACTOR_Q } do
  LowRank[name] = function(self, factor, seed)
    expect(name, nil, factor)
    check.value("the seed", seed or 0, check.whole)
    try(name, C.ddprt_lowrank_orthonormalize(factor, self._handle, which, seed or 0))
    return factor
  end
end

--- P = M Q. M is the buffer, once any residual has been added to it.
---@param p ddprt.Tensor
---@param buffer ddprt.Tensor
---@param q ddprt.Tensor
---@param residual ddprt.Tensor?
---@return ddprt.Tensor p
function LowRank:project(p, buffer, q, residual)
  expect("project", residual, p, buffer, q)
  try("project", C.ddprt_lowrank_project(p, buffer, self._handle, residual, q))
  return p
end

--- Q = M'P, where M is the buffer.
---@param q ddprt.Tensor
---@param buffer ddprt.Tensor
---@param p ddprt.Tensor
---@return ddprt.Tensor q
function LowRank:backproject(q, buffer, p)
  expect("backproject", nil, q, buffer, p)
  try("backproject", C.ddprt_lowrank_backproject(q, self._handle, buffer, p))
  return q
end

--- buffer = P Q'. With the last two, first residual = buffer - P own_q'.
---@param buffer ddprt.Tensor
---@param p ddprt.Tensor
---@param q ddprt.Tensor
---@param residual ddprt.Tensor?
---@param own_q ddprt.Tensor? as `backproject` left it
---@return ddprt.Tensor buffer
function LowRank:reconstruct(buffer, p, q, residual, own_q)
  expect("reconstruct", residual, buffer, p, q)
  if own_q ~= nil then check.value("reconstruct: this rank's own Q", own_q, tensor.kind) end
  try("reconstruct", C.ddprt_lowrank_reconstruct(buffer, residual, self._handle, p, q, own_q))
  return buffer
end

--- Plans the passes for a buffer that holds `parts`, one after another.
---@param parts ddprt.LowRankPart[]
---@param options? { device: string? }
---@return ddprt.LowRank
return function(parts, options)
  check.only_list("low_rank", "the parts", check.value("low_rank: the parts", parts, check.table))
  local listed = library.new("ddprt_lowrank_part[?]", #parts)
  for index = 1, #parts do
    local part = check.options("low_rank", check.value("low_rank: each part", parts[index], check.table), PART)
    if not (part.rows and part.columns and part.rank) then
      blame.raise "low_rank: each part needs rows, columns and rank"
    end
    listed[index - 1] = { part.count or math.min(part.rows * part.columns, 2 ^ 53), part.rows, part.columns, part.rank }
  end
  local on = device.open(check.options("low_rank", options, { device = tensor.options.device }).device)
  try("low_rank", C.ddprt_lowrank_new(slot, on, listed, #parts))
  local handle = ffi.gc(slot[0], C.ddprt_lowrank_free)
  return setmetatable({
    _handle = handle,
    p_count = library.integer(C.ddprt_lowrank_count(handle, C.DDPRT_FACTOR_P)),
    q_count = library.integer(C.ddprt_lowrank_count(handle, C.DDPRT_FACTOR_Q)),
  }, LowRank)
end
