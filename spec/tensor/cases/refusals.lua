local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local device = require "ddprt.ffi.device"

local SCENE = [[local ddprt, x, ints, mask, v, closed, g, plan, low_rank, zeros, tensor, at = ...
%s
device.synchronize()]]

-- Each is a user's line and a part of its message. x is f32 [2, 3], ints is i32 [6], mask is u8 [6] with three true, v
-- is f32 [2], g is a generator, plan is for x at rank 1, and at{...} makes i32 positions.
local REFUSALS = {
  ["constructors"] = {
    { "tensor 'a'", "each value must be a number, not 'a'" },
    { "tensor { { 1, 2 }, { 3 } }", "the lists are ragged" },
    { "tensor { 1, { 2 } }", "each value must be a number, not a table" },
    { "tensor { 1, 2, dtype = 'i32' }", "the values must be a plain list, without the key 'dtype'" },
    { "tensor { [0] = 1, 2 }", "without the key 0" },
    { "local t = {} t[1] = t tensor(t)", "at most 8 dimensions" },
    { "tensor({ 256 }, { dtype = 'u8' })", "from 0 to 255, not 256" },
    { "tensor({ 0.5 }, { dtype = 'i32' })", "not 0.5" },
    { "tensor({ 1 }, { dtype = 'f64' })", "dtype must be one of f32, f16, bf16, i32, i64, u8, not 'f64'" },
    { "tensor({ 1 }, { dtpye = 'f16' })", "no option 'dtpye'; did you mean 'dtype'?" },
    { "zeros(2, 3)", "the options must be a table, not 3" },
    { "zeros { 2, 3, dtype = 'f16' }", "the shape must be a plain list, without the key 'dtype'" },
    { "zeros()", "the shape must be a list of sizes, not nil" },
    { "zeros { -1 }", "a size must be a whole number of 0 or more, not -1" },
    { "zeros { 2.5 }", "not 2.5" },
    { "zeros(0 / 0)", "not nan" },
    { "zeros { 2 ^ 32, 2 ^ 32 }", "the shape [4294967296, 4294967296] is too large" },
    { "zeros { 0, 2 ^ 53, 2 ^ 53 }", "is too large" },
    { "zeros(2 ^ 48, { dtype = 'i64' })", "memory" },
    { "zeros(1, { device = 'gpu' })", "device must be one of cpu, cuda" },
    { "ddprt.zeros_like { 1 }", "must be a tensor, not a table" },
  },
  ["views"] = {
    { "x:view(4)", "a tensor of shape [2, 3] cannot be seen as [4]" },
    { "x:view(4, -1)", "6 elements cannot be seen as [4, -1]" },
    { "x:view(-1, -1)", "not -1" },
    { "x:view(6, nil)", "argument 2 is nil" },
    { "x:view 'f64'", "view: the dtype must be" },
    { "x:view 'i64'", "the last dimension has 12 bytes, which is not a whole number of i64" },
    { "mask:narrow(1, 1, 4):view 'f32'", "does not start at a multiple of 4 bytes" },
    { "x:transpose():view 'u8'", "not contiguous: clone it first" },
    { "x:transpose():view(6)", "not contiguous: clone it first" },
    { "x:narrow(0, 0, 1)", "no dimension 0; dimensions count from 1" },
    { "x:narrow(2, 2, 2)", "offset 2 and length 2 are out of range" },
    { "x:narrow(2, 2 ^ 53, 2 ^ 53)", "out of range" },
    { "x:narrow(1, 1)", "narrow needs three numbers" },
    { "x:permute(1, 1)", "must name each dimension of [2, 3] once" },
    { "x:permute { 2 }", "must name each dimension" },
    { "x:transpose(1, 2)", "see permute" },
    { "x:expand(4, 3)", "cannot be expanded to [4, 3]" },
    { "x:expand(5, 2, 3):fill(0)", "an expanded view cannot be written" },
    { "x:expand(2 ^ 44, 2, 3):sum()", "memory" },
    { "x:expand(2 ^ 30, 2, 3):transpose():orthonormalize()", "an expanded view cannot be written" },
    { "x:expand(2 ^ 30, 2, 3):totable()", "too large for lists" },
    { "x:shape(3)", "no dimension 3" },
    { "x:item()", "shape [2, 3], not one element" },
    { "x:to('cpu'):transpose():pointer()", "not contiguous" },
    { "x:to 'float'", "must be one of f32" },
    { "x:to('cpu', 'f16')", "to takes one argument" },
    { "x:copy(v)", "has shape [2, 3], but the source has shape [2]" },
    { "x:copy { 1 }", "must be a tensor, not a table" },
  },
  ["arithmetic"] = {
    { "x:add(x:transpose())", "has shape [2, 3], but its operand has shape [3, 2]" },
    { "x:add(ints)", "the tensor is f32, but its operand is i32" },
    { "x:add '1'", "add needs a tensor or a number, not '1'" },
    { "x:add(x, v)", "the scale must be a number, not a tensor" },
    { "x:mul(x, 2)", "mul takes one operand" },
    { "x:abs(v)", "abs takes no argument" },
    { "ints:mul(0.5)", "i32, which cannot hold 0.5" },
    { "mask:fill(256)", "u8, which cannot hold 256" },
    { "ints:add(0 / 0)", "cannot hold" },
    { "ints:sqrt()", "must be f32, f16 or bf16, not i32" },
    { "ints:div(0)", "integer division by zero" },
    { "x:clamp()", "needs a lower or an upper bound" },
    { "x:clamp(2, 1)", "the lower bound, 2, is over the upper one, 1" },
    { "x:clamp(3, v)", "its operand has shape [2]" },
    { "x:clamp(3, ints)", "its operand is i32" },
    { "ints:clamp(3, 4.5)", "cannot hold 4.5" },
    { "x:gt(0, { out = x })", "the mask must be u8, not f32" },
    { "x:where(ints, 0)", "the mask must be u8, not i32" },
    { "x:where(mask)", "where needs a tensor or a number, not nil" },
    { "x:sum(1)", "the options must be a table, not 1" },
    { "x:sum { out = v }", "`out` must have one element" },
    { "x:sum { dim = 1, out = v }", "`out` must have 3 elements" },
    { "zeros { 2, 3, 4 }:max { dim = 3, out = zeros { 3, 2 } }", "the result has shape [2, 3], but `out` has" },
    { "x:sum { accumulate = true }", "accumulate needs dim and out" },
    { "zeros(0):max()", "max: the tensor is empty" },
    { "x:norm(-1)", "p must be 0 or more, not -1" },
    { "x:dot(v)", "its operand has shape [2]" },
    { "x:matmul(x)", "cannot multiply shapes [2, 3] and [2, 3]" },
    { "v:matmul(x)", "cannot multiply shapes [2] and [2, 3]" },
    { "x:matmul(x:transpose(), { out = x })", "the product has shape [2, 2], but `out` has shape [2, 3]" },
    { "x:matmul(x:transpose(), { beta = 1 })", "beta needs out" },
    { "x:matmul(ints:view(3, 2))", "the right matrix must be f32, f16 or bf16, not i32" },
    { "x:orthonormalize()", "no more columns than rows, not shape [2, 3]" },
  },
  ["selection"] = {
    { "x:pack(x)", "the mask must be u8, not f32" },
    { "v:pack(mask)", "the mask has shape [6]" },
    { "x:unpack(mask, v)", "the mask selects 3 elements, but the packed tensor has 2" },
    { "x:gather { 0 }", "the positions must be a tensor" },
    { "x:gather(v)", "positions must be i32 or i64, not f32" },
    { "x:gather(at { 6 })", "position 6 is out of range: there are 6, counted from 0" },
    { "zeros(0):gather(at { 0 })", "position 0 is out of range" },
    { "x:gather(at { { 0 } }, { dim = 2 })", "must be a vector, or match [2, 3] in the other dimensions" },
    { "x:scatter(at { 0, -1 }, 9)", "position -1 is out of range" },
    { "x:scatter_add(tensor({ 0, 2 ^ 32 }, { dtype = 'i64' }), 9)", "position 4294967296 is out of range" },
    { "x:scatter(at { 0, 1, 2 }, v)", "the positions pick shape [3], but the values have shape [2]" },
    { "x:topk(7)", "cannot take the top 7 of 6" },
    { "x:topk(0.5)", "k must be a whole number" },
    { "ints:topk(1)", "must be f32, f16 or bf16" },
    { "x:pack_bits()", "must be u8 or i32, not f32" },
    { "mask:pack_bits(17)", "from 1 to 16, not 17" },
    { "x:encode 'e3m4'", "the format must be one of" },
    { "mask:encode 'e4m3'", "must be f32, f16 or bf16, not u8" },
    { "x:encode('e8m0', { generator = ddprt.generator('shared', 1) })", "takes no generator" },
    { "x:decode 'e4m3'", "must be u8, not f32" },
    { "ddprt.generator('shared', 1):round(mask)", "must be f32, f16 or bf16, not u8" },
    { "mask:unpack_bits(2 ^ 53)", "but the tensor has 6" },
  },
  ["generators and plans"] = {
    { "ddprt.generator 'local'", "the kind must be one of shared, per_rank" },
    { "ddprt.generator('shared', -1)", "the seed must be a whole number" },
    { "g:uniform(ints)", "must be f32, f16 or bf16, not i32" },
    { "g:uniform(x, 2, 1)", "2 and 1 are not a lower and an upper bound" },
    { "g:normal(x, 0, -1)", "not a mean and a deviation" },
    { "g:normal { 2, 3 }", "must be a tensor" },
    { "g:sample(3, 4)", "the count must be a whole number from 0 to 3" },
    { "low_rank { rows = 2, columns = 2, rank = 1 }", "the parts must be a plain list" },
    { "low_rank { 2, 2, 1 }", "each part must be a table, not 2" },
    { "low_rank { { rows = 2, columns = 2 } }", "each part needs rows, columns and rank" },
    { "low_rank { { rows = 2, columns = 3, rank = 3 } }", "a 2 x 3 matrix cannot have rank 3" },
    { "low_rank { { rows = 2, columns = 3, rank = 1, count = 7 } }", "7 values do not fit a 2 x 3 matrix" },
    { "low_rank { { rows = 2 ^ 40, columns = 2 ^ 40, rank = 1 } }", "too large" },
    { "plan:project(v, x, v)", "Q must have 3 elements for this plan, not 2" },
    { "plan:project(v, ints, zeros(3))", "the buffer must be f32, not i32" },
    { "plan:project(x:view(6):narrow(1, 0, 2), x, zeros(3), zeros(6))", "share memory" },
    { "plan:reconstruct(zeros(6), v, zeros(3), x)", "give both, or neither" },
    { "plan:reconstruct(x, v)", "reconstruct needs tensors, not nil" },
    { "plan:orthonormalize_q(v)", "Q must have 3 elements" },
  },
  ["syntax"] = {
    { "x.sum()", "call sum on a tensor with a colon" },
    { "x.add(1)", "call add on a tensor with a colon" },
    { "g.uniform(x)", "call uniform with a colon" },
    { "plan.project(v, x, v)", "call project with a colon" },
    { "x:nrom()", "a tensor has no 'nrom'; did you mean 'norm'?" },
    { "x.name = 'a'", "a tensor has no fields to assign" },
    { "local _ = #x", "use t:numel()" },
    { "local _ = -x", "use t:mul(-1)" },
    { "local _ = x + 1", "tensors have no operators: use a:add(b)" },
    { "local _ = x - x", "use a:sub(b)" },
    { "local _ = 2 * x", "use a:mul(b)" },
  },
  ["tiles, reductions and transforms"] = {
    { "x:tiles(0)", "tiles: the rows must be" },
    { "x:view(1, 2, 3):permute(3, 2, 1):tiles(2)", "neither a matrix nor contiguous" },
    { "x:topk(1, { dim = { 2, 1 } })", "must be the last ones, in order" },
    { "x:topk(1, { dim = { 1, 1, 2 } })", "must be the last ones, in order" },
    { "x:tiles(2):topk(3, { dim = { 3, 4 } })", "cannot take the top 3 of 2" },
    { "x:tiles(2):scatter(at { 0, 2 }, 9, { dim = { 3, 4 } })", "position 2 is out of range: there are 2" },
    { "x:tiles(2):gather(at { { 0 } }, { dim = { 3, 4 } })", "must be a vector, or have a shape like [1, 3, 1]" },
    { "x:scatter_mean(at { 0, 6 }, 9)", "position 6 is out of range: there are 6" },
    { "x:scatter_mean(at { 0, 1, 2 }, v)", "the positions pick shape [3], but the values have shape [2]" },
    { "ints:scatter_mean(at { 0 }, 9)", "the tensor must be f32, f16 or bf16" },
    { "x:mean { dim = {} }", "a dimension, or a list of them" },
    { "x:mean { dim = { 2, -1 } }", "dim names dimension -1 twice" },
    { "x:max { dim = 1, block = 2 }", "max takes dim or block, and not both" },
    { "x:max { keepdim = true }", "keepdim needs dim" },
    { "x:std { dim = 1, out = v }", "`out` must have 3 elements" },
    { "x:std { block = 2, out = v }", "`out` must have 3 elements" },
    { "x:norm(-1, { dim = 1 })", "p must be 0 or more" },
    { "ints:std()", "must be f32, f16 or bf16, not i32" },
    { "zeros({ 2, 0 }):min { dim = 2 }", "of shape [2, 0], is empty there" },
    { "x:nonzero { above = v }", "`above` must have one element" },
    { "x:hadamard { dim = { 1, 2 } }", "the length must be a power of two, but [2, 3] has 3 there" },
    { "zeros(4097):dct()", "the length can be at most 4096" },
    { "ints:idct()", "must be f32, f16 or bf16" },
    { "v:expand(2, 2):dct()", "expand" },
    { "v:expand(2, 2):mul(v:expand(2, 2))", "expand" },
    { "v:repeat_interleave(3, { output_size = 3 })", "must end in the last of 2 blocks of 3, but is 3" },
    { "x:split { 2, 3 }", "the shapes hold 5 elements, not 6" },
    { "x:split { 2, { 5 } }", "a part of shape [5] at offset 2 does not fit into 6 elements" },
    { "x:transpose():split { 6 }", "not contiguous: clone it first" },
    { "ddprt.cat { x, closed }", "closed" },
    { "ddprt.cat {}", "cat: the first part must be a tensor" },
    { "ddprt.cat { x, ints }", "part 2 is i32" },
    { "ddprt.cat({ x, v }, { dim = 1 })", "part 2 has shape [2], which does not match [2, 3]" },
    { "g:positions(3, 4)", "the count must be a whole number from 0 to 3" },
  },
  ["closed tensors"] = {},
}

for line in
  ([[closed:view(6) closed:narrow(1,0,1) closed:transpose() closed:expand(2,3) closed:clone() closed:to'cpu'
  closed:totable() closed:fill(0) closed:abs() closed:sum() closed:sum{dim=1} closed:gt(0) closed:topk(1)
  closed:pack(mask) closed:gather(at{0}) closed:matmul(x:transpose()) closed:transpose():orthonormalize() x:add(closed)
  x:copy(closed) x:clamp(3,closed) x:dot(closed) x:scatter(ints,closed) g:normal(closed)
  closed:tiles(2) closed:std() closed:max{dim=1} closed:dct() closed:topk(1,{dim={1,2}}) ddprt.cat{closed}
  closed:gather(at{0},{dim={1,2}}) closed:nonzero{above=1} closed:repeat_interleave(2)
  closed:nonzero() plan:reconstruct(closed,v,zeros(3))]]):gmatch "%S+"
do
  table.insert(REFUSALS["closed tensors"], { line, "the tensor is closed" })
end

local function at(positions)
  return ddprt.tensor(positions, { dtype = "i32" })
end

local function expect_refusal(line, wanted)
  local x, ints, v = ddprt.tensor { { 1, 2, 3 }, { 4, 5, 6 } }, at { 0, 1, 2, 3, 4, 5 }, ddprt.tensor { 7, 8 }
  local mask, closed, g = ints:lt(3), x:clone(), ddprt.generator("shared", 1)
  local low_rank = ddprt.compress.low_rank
  closed:close()
  local script = setfenv(assert(loadstring(SCENE:format(line), "@mine.lua")), { device = device })
  local plan = low_rank { { rows = 2, columns = 3, rank = 1 } }
  local passed, message =
    pcall(script, ddprt, x, ints, mask, v, closed, g, plan, low_rank, ddprt.zeros, ddprt.tensor, at)
  assert(not passed, line .. " was accepted")
  -- A GPU's kernel finds bad data later, and the message says so.
  local site = message:find "earlier operation on the GPU" and "^mine%.lua:[23]: " or "^mine%.lua:2: "
  assert(message:find(site) and message:find(wanted, 1, true), ("%s gave: %s"):format(line, message))
  compare.same(x, { 1, 2, 3, 4, 5, 6 }, "x after " .. line)
  compare.same(ints, { 0, 1, 2, 3, 4, 5 }, "ints after " .. line)
  compare.same(mask, { 1, 1, 1, 0, 0, 0 }, "mask after " .. line)
  compare.same(v, { 7, 8 }, "v after " .. line)
  compare.same(g:number(), ddprt.generator("shared", 1):number(), "the next draw after " .. line)
  collectgarbage()
end

return function(case)
  for _, subject in ipairs(require("ddprt.base.check").sorted_keys(REFUSALS)) do
    case(subject .. " name the cause and the user's line, and change nothing", function()
      local problems = {}
      for _, refusal in ipairs(REFUSALS[subject]) do
        problems[#problems + 1] = select(2, pcall(expect_refusal, unpack(refusal)))
      end
      assert(#problems == 0, table.concat(problems, "\n"))
    end)
  end

  case("what depends on the device is refused too", function()
    if device.default == "cpu" then return expect_refusal("ints:div(at { 2, 2, 2, 2, 2, 0 })", "division by zero") end
    expect_refusal("x:add(x:to 'cpu')", "different devices, cuda and cpu")
    expect_refusal("x:gather(at { 0 }:to 'cpu')", "different devices")
    expect_refusal("plan:orthonormalize_p(v:to 'cpu')", "different devices")
    expect_refusal("x:pointer()", "the tensor is on the GPU")
  end)
end
