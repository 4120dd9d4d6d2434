local expect = require "spec.support.expect"
local process = require "spec.support.process"

local function idx(shape, bytes)
  local header = "\0\0\8" .. string.char(#shape)
  for _, size in ipairs(shape) do
    header = header
      .. string.char(
        math.floor(size / 2 ^ 24),
        math.floor(size / 2 ^ 16) % 256,
        math.floor(size / 256) % 256,
        size % 256
      )
  end
  return header .. bytes
end

local IMAGES, LABELS = idx({ 2, 1, 2 }, "\0\255\51\102"), idx({ 2 }, "\9\3")

--- A folder of the four files, with the training ones as given.
local function folder_of(images, labels)
  local folder = process.folder()
  for name, bytes in pairs {
    ["train-images-idx3"] = images,
    ["train-labels-idx1"] = labels,
    ["t10k-images-idx3"] = IMAGES,
    ["t10k-labels-idx1"] = LABELS,
  } do
    process.write(("%s/%s-ubyte"):format(folder, name), bytes)
  end
  return folder
end

local function gzipped(bytes)
  return process.expect_success(process.execute { "gzip", "-c", process.file("plain", bytes) }).stdout
end

describe("fashion_mnist", function()
  local ddprt = require "ddprt"

  it("reads a folder that the user names, gzipped or not, and normalises the pixels", function()
    for _, images in ipairs { IMAGES, gzipped(IMAGES) } do
      local train = ddprt.data.fashion_mnist({ folder = folder_of(images, LABELS) }).train
      local inputs, labels = train:batch(ddprt.tensor({ 1, 0 }, { dtype = "i32" }))
      assert.are.same({ 2, 1, 1, 2 }, inputs:shape())
      expect.near(
        { (0.2 - 0.286) / 0.353, (0.4 - 0.286) / 0.353, -0.286 / 0.353, 0.714 / 0.353 },
        inputs:view(-1):totable(),
        1e-6
      )
      assert.are.same({ 3, 9 }, labels:totable())
    end
  end)

  local packed = gzipped(IMAGES)
  for _, case in ipairs {
    { "an empty file", "", LABELS, "train-images-idx3-ubyte is not an IDX file" },
    { "a web page", "<html>404</html>", LABELS, "is not an IDX file" },
    { "a cut header", IMAGES:sub(1, 9), LABELS, "is cut short in its header" },
    { "cut data", IMAGES:sub(1, -2), LABELS, "takes 4 bytes, but it has 3" },
    { "extra data", IMAGES .. "x", LABELS, "holds more than the shape" },
    { "a header that claims too much", idx({ 2 ^ 31, 2 ^ 20, 28 }, "x"), LABELS, "too short for the shape" },
    { "cut gzip", packed:sub(1, -6), LABELS, "gzip data is cut short" },
    { "a wrong checksum", packed:sub(1, -9) .. "oops" .. packed:sub(-4), LABELS, "gzip data is damaged" },
    { "labels in place of images", LABELS, LABELS, "must hold images" },
    { "too few labels", IMAGES, idx({ 1 }, "\1"), "has 2 images, but" },
    { "a label out of range", IMAGES, idx({ 2 }, "\1\10"), "has the label 10" },
  } do
    it("refuses " .. case[1], function()
      local ok, problem = pcall(ddprt.data.fashion_mnist, { folder = folder_of(case[2], case[3]) })
      assert.is_false(ok)
      expect.mentions(problem, case[4])
    end)
  end
end)
