local expect = require "spec.support.expect"
local process = require "spec.support.process"

--- Runs on a rank. Spoils a valid call of each public function in several ways. Returns how many functions it met, the
--- spoilt calls that were accepted, and the functions that it could not call.
local function walk(ddprt, _, folder)
  local ffi = require "ffi"
  ffi.cdef "int chdir(const char *path);"
  assert(ffi.C.chdir(folder) == 0)
  local calls = require "spec.fuzz.calls"
  local count, accepted, is_reached = 0, {}, {}

  -- The tables whose keys are the user's to choose, by function and place.
  local IS_OPEN = {
    ["module 1"] = true,
    ["save 2"] = true,
    ["reduce_dict 1"] = true,
    ["check_stability 2"] = true,
    ["pairs 1"] = true,
    ["next 1"] = true,
    ["either 1"] = true,
    ["either 2"] = true,
    ["value 3"] = true,
    ["picks 3"] = true,
  }

  calls.each(function(name, called, with)
    local short, is_method = name:match "[%w_]+$", name:find ":"
    if name:find ":__" or called == ddprt.nn.without_gradients then return end -- an operator; it passes its own on
    local valid = calls.valid(name) or {}
    local function is_accepted(spoil)
      local has_returned = false
      pcall(with, function(object)
        local arguments = {}
        for place, argument in ipairs(valid) do
          arguments[place] = calls.build(argument)
        end
        if not spoil(arguments) then return end
        if is_method then
          called(object, unpack(arguments, 1, table.maxn(arguments)))
        else
          called(unpack(arguments, 1, table.maxn(arguments)))
        end
        has_returned = true
      end)
      return has_returned
    end
    local function try(what, spoil)
      if is_accepted(spoil) then table.insert(accepted, name .. ": " .. what) end
    end

    local method = name:match "[^:]*$" -- which may suit only some of the objects that have it
    count, is_reached[method] = count + 1, is_reached[method] or false
    if not is_accepted(assert) then return end
    is_reached[method] = true
    for place = #valid + 1, #valid + 4 do
      try("an unknown option as argument " .. place, function(arguments)
        arguments[place] = { unknown = 1 }
        return true
      end)
    end
    for place = 1, #valid do
      local function add_key(given)
        if type(given) ~= "table" or getmetatable(given) or IS_OPEN[short .. " " .. place] then return false end
        given.unknown = 1
        return true
      end
      try("an unknown key in argument " .. place, function(arguments)
        return add_key(arguments[place])
      end)
      local sample = calls.build(valid[place])
      for key in pairs(type(sample) == "table" and not getmetatable(sample) and sample or {}) do
        try(("an unknown key in %s of argument %d"):format(key, place), function(arguments)
          return add_key(arguments[place][key])
        end)
      end
    end
  end)

  local unreached = {}
  for method, reached in pairs(is_reached) do
    if not reached then table.insert(unreached, method) end
  end
  table.sort(unreached)
  return { count = count, accepted = accepted, unreached = unreached }
end

describe("a public function #cpu", function()
  it("ignores no extra argument and no unknown option", function()
    local found = process.ranks(1, walk, { argument = process.folder() })[1]
    assert.is_true(found.count > 300)
    assert.equal("", table.concat(found.accepted, "\n"))
    -- A rank cannot send to itself, and `fail` always raises.
    assert.equal(
      "ddprt.check.fail recv send",
      table.concat(found.unreached, " "),
      "give these a valid call in spec/fuzz/subjects.lua"
    )
  end)

  local function run(line)
    local source = "local nn, t = ddprt.nn, ddprt.zeros { 2, 2 }\n" .. line
    return process.ddprt { "run", process.file("slip.lua", source) }
  end

  for _, case in ipairs {
    { "t:clone(t)", "clone takes no arguments, but argument 1 is a tensor: leave it out" },
    { "t:narrow(1, 0, 1, nil, 2)", "narrow takes at most 3 arguments, but argument 5 is 2" },
    { "t:topk(1, nil, true)", "options go in one table" },
    { "t:view(-1):copy(t:topk(4))", "copy takes one argument", "put the call in ()" },
    { "ddprt.nn.dropout(0.1, true)", "ddprt.nn.dropout takes one argument" },
    { "ddprt:world()", "call ddprt.world with a dot" },
    { "nn.sequential { nn.relu() }(t, t)", "a built-in layer takes one argument", "nn.module" },
    { "nn.module { head = nn.relu(), forward = function(self, x) return self:head(x) end }(t)", "with a dot" },
    { "nn.sequential { nn.relu(), head = nn.relu() }", "without the key 'head'" },
    { "nn.layer_norm(2, { elementwise_affine = false, bias = true })", "no bias without elementwise_affine" },
  } do
    it("says what to do about " .. case[1], function()
      expect.failure(run(case[1]), "slip.lua:2: ", unpack(case, 2))
    end)
  end

  it("takes nil for an extra argument, and any that ddprt gives a callback", function()
    process.expect_success(run [[
      assert(t:numel(nil) == 4 and select("#", t:topk(1)) == 2 and select("#", t:numel()) == 1)
      local model = nn.module { linear = nn.linear(2, 1), forward = function(self, x, y) return self.linear(x) * y end }
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = ddprt.seconds } }
      trainer:step(function() return model(t, 2):sum() end)]])
  end)
end)
