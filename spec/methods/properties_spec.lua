--- What holds for every entry of ddprt.methods and ddprt.optim. Their own specs compare them with references.
local devices = require "spec.support.devices"
local process = require "spec.support.process"

local function launch(ranks, device, options)
  options.folder = process.folder()
  local outcomes = process.ranks(ranks, function(_, _, argument)
    return require("spec.methods.trials").run(argument)
  end, devices.with(device, { argument = options }))
  return { ranks = outcomes, folder = options.folder }
end

--- Calls `check(trials, name)` on each subject's outcomes on rank 0, and reports all that fail.
local function each_subject(launched, check)
  local problems, count = {}, 0
  for name, trials in pairs(launched.ranks[1]) do
    local ok, problem = pcall(check, trials, name)
    problems[#problems + 1] = not ok
        and name .. ": " .. tostring(type(problem) == "table" and problem.message or problem)
      or nil
    count = count + 1
  end
  assert(count >= 4 and #problems == 0, table.concat(problems, "\n"))
end

local function expect_same_weights(wanted, got, what)
  for index, weights in ipairs(wanted.weights) do
    for position, weight in ipairs(weights) do
      local other = got.weights[index][position]
      assert(weight == other, ("%s: parameter %d has %.9g, not %.9g"):format(what, index, other, weight))
    end
  end
end

local function expect_downhill(outcome, what)
  assert(#outcome.uphill == 0, ("%s: these did not go downhill: %s"):format(what, table.concat(outcome.uphill, ", ")))
end

devices.describe("every method and optimizer", function(device)
  local of_three

  for _, ranks in ipairs { 3, 1, 8 } do
    describe(("on %d ranks"):format(ranks), function()
      local launched
      -- Many ranks on few cores are slow, and so is the emulation.
      local is_cpu = device == devices.cpu
      local is_plain, is_brief = not is_cpu and ranks == 8, ranks == 8 or not is_cpu and ranks == 3

      lazy_setup(function()
        of_three = of_three or launch(3, device, { is_brief = not is_cpu })
        local options = { earlier = of_three.folder, is_brief = is_brief, is_plain = is_plain }
        launched = ranks == 3 and of_three or launch(ranks, device, options)
      end)

      it("takes parameters of every shape downhill", function()
        each_subject(launched, function(trials)
          expect_downhill(trials.plain, "a plain run")
        end)
      end)

      it("ends every trial with the same finite weights on all ranks", function()
        each_subject(launched, function(trials, name)
          for trial, outcome in pairs(trials) do
            assert(outcome.moved < math.huge, trial .. ": a weight is not finite")
            for _, other in ipairs(launched.ranks) do
              expect_same_weights(outcome, other[name][trial], trial)
            end
          end
        end)
      end)

      if ranks ~= 3 then
        it("goes on from a checkpoint of 3 ranks", function()
          each_subject(launched, function(trials)
            expect_downhill(trials.resized, "after the resume")
          end)
        end)
      end
      if is_plain then return end

      it("resumes bit for bit, between two averagings too", function()
        each_subject(launched, function(trials)
          expect_same_weights(trials.plain, trials.resumed, "after the resume")
        end)
      end)

      it("keeps nothing of a skipped step", function()
        each_subject(launched, function(trials)
          assert.equal(1, trials.skipped.skipped)
          expect_same_weights(trials.skipped, trials.skipped_again, "with other gradients in that step")
          if trials.shorter then expect_same_weights(trials.shorter, trials.skipped, "against a run without it") end
        end)
      end)
      if is_brief then return end

      it("learns after a step that one rank skipped, and leaves alone only a parameter that no rank uses", function()
        each_subject(launched, function(trials)
          expect_downhill(trials.skipped_alone, "after one rank's first step was skipped")
          assert.same({ "convolution" }, trials.unused.uphill)
          assert.same(trials.unused.start, trials.unused.weights[2])
        end)
      end)

      it("stays where it is on zero gradients, and learns after them", function()
        each_subject(launched, function(trials)
          -- Weight decay takes at most lr * 0.1 of a weight of 0.15 in each step.
          assert(trials.zero.moved < 0.005, "a weight moved by " .. trials.zero.moved)
          expect_downhill(trials.late, "after two steps of zeros")
        end)
      end)

      it("skips no step whose gradients are finite, however large or small", function()
        each_subject(launched, function(trials)
          for trial, outcome in pairs(trials) do
            assert(trial:find "^skipped" or outcome.skipped == 0, trial .. ": steps were skipped")
          end
        end)
      end)
    end)
  end
end)
