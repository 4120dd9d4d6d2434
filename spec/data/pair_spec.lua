local ddprt = require "ddprt"
local expect_pair = require "ddprt.data.pair"
local support = require "spec.data.support"

local function csv(text)
  return ddprt.data.csv(support.file("table.csv", text)).train
end

describe("a training set and a test set that were made apart", function()
  local train = csv "x,z,label\n1,2,a\n3,5,b\n4,4,c\n"

  it("must number their classes alike", function()
    support.refuses(function()
      ddprt.data.normalize { train = train, test = csv "x,z,label\n1,2,a\n3,5,c\n" }
    end, "class 1 is 'b' in the training set, but 'c' in the test set")
    expect_pair(train, csv "x,z,label\n1,2,a\n3,5,b\n")
  end)

  it("must have their columns in one order", function()
    support.refuses(function()
      expect_pair(train, csv "z,x,label\n1,2,a\n")
    end, "'z' is feature 2 of the training set, but feature 1 of the test set")
    expect_pair(train, csv "X1,X2,label\n1,2,a\n")
  end)

  it("must both be normalised, unless a transform may do that", function()
    local normalized = ddprt.data.normalize(train).train
    support.refuses(function()
      expect_pair(normalized, train)
    end, "the test set is not normalised")
    support.refuses(function()
      expect_pair(train, normalized)
    end, "the training set is not normalised")
    expect_pair(normalized, normalized)
    expect_pair(normalized, ddprt.data.dataset(ddprt.zeros { 1, 2 }, ddprt.zeros(1), { transform = print }))
  end)
end)

describe("a job", function()
  it("refuses a test set that alone is not normalised", function()
    local set = csv "x,label\n1,a\n3,b\n"
    support.refuses(function()
      ddprt.train {
        model = ddprt.nn.linear(1, 2),
        data = { train = ddprt.data.normalize(set).train, test = set },
        optimizer = ddprt.optim.sgd { lr = 0.1 },
        steps = 1,
        batch_size = 1,
      }
    end, "the test set is not normalised")
  end)
end)
