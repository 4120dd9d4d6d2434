local ddprt = require "ddprt"
local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"
local support = require "spec.data.support"

local gzipped, idx = support.gzipped, support.idx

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

describe("fashion_mnist", function()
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
    { "an empty file", "", LABELS, "train-images-idx3-ubyte is not an IDX, .npy, safetensors or llm.c file" },
    { "a web page", "<html>404</html>", LABELS, "is not an IDX, .npy, safetensors or llm.c file" },
    { "a cut header", IMAGES:sub(1, 9), LABELS, "is cut short in its header" },
    { "cut data", IMAGES:sub(1, -2), LABELS, "takes 4 bytes, but it has 3" },
    { "extra data", IMAGES .. "x", LABELS, "holds more than the shape" },
    { "a header that claims too much", idx({ 2 ^ 31, 2 ^ 20, 28 }, "x"), LABELS, "is cut short: shape" },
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

describe("cifar10", function()
  local function record(label)
    return string.char(label) .. ("\255"):rep(1024) .. "\0" .. ("\51"):rep(1023) .. string.char(label):rep(1024)
  end
  local function cifar10(last, augment)
    local folder = process.folder()
    for part = 1, 4 do
      process.write(("%s/data_batch_%d.bin"):format(folder, part), record(part))
    end
    process.write(folder .. "/data_batch_5.bin", last)
    process.write(folder .. "/test_batch.bin.gz", gzipped(record(7)))
    return ddprt.data.cifar10 { folder = folder, augment = augment }
  end

  it("joins the five files, normalises each channel, and augments only the training set", function()
    local data = cifar10(record(9) .. record(0), true)
    local inputs, labels = support.all(data.train)
    assert.are.same({ 1, 2, 3, 4, 9, 0 }, labels)
    expect.near(
      { 0.5086 / 0.2470, -0.4822 / 0.2435, -0.2822 / 0.2435, (9 / 255 - 0.4465) / 0.2616 },
      { inputs[5][1][32][32], inputs[5][2][1][1], inputs[5][2][1][2], inputs[5][3][9][9] },
      1e-5
    )
    assert.are_not.same(inputs, (support.all(data.train, { epoch = 1 })))
    assert.are.same({ support.all(data.test) }, { support.all(data.test, { epoch = 1 }) })
  end)

  it("refuses a cut file and a label out of range", function()
    support.refuses(function()
      cifar10(record(1):sub(2))
    end, "data_batch_5.bin is cut short")
    support.refuses(function()
      cifar10(record(1) .. record(10))
    end, "data_batch_5.bin has the label 10 at sample 1")
  end)
end)

describe("images of the user's own", function()
  it("are normalised by channel", function()
    local images = ddprt.tensor(
      { { { { 0, 2 } }, { { 10, 10 } } }, { { { 2, 0 } }, { { 30, 30 } } } },
      { dtype = "u8" }
    )
    local train = ddprt.data.normalize(ddprt.data.dataset(images, ddprt.zeros(2))).train
    assert.are.same({ { { -1, 1 } }, { { -1, -1 } } }, support.all(train)[1])
  end)

  it("are not cropped across their channels, or to nothing", function()
    for advice, shape in pairs { permute = { 1, 8, 8, 3 }, ["could leave nothing"] = { 1, 4, 4 }, needs = { 1, 64 } } do
      support.refuses(function()
        ddprt.data.dataset(ddprt.zeros(shape), ddprt.zeros(1), { augment = true })
      end, advice)
    end
  end)
end)

--- For each dtype, which of the 50 crops and flips of a [2, 5, 7] image each of 1000 samples got.
local function crops_drawn(ddprt_)
  local pixels, known, drawn = {}, {}, {}
  for index = 1, 70 do
    pixels[index] = index
  end
  for choice = 0, 49 do
    local top, left, wanted = choice % 5 - 2, math.floor(choice / 5) % 5 - 2, {}
    for index = 0, 69 do
      local y, x = math.floor(index / 7) % 5 + top, (choice < 25 and index % 7 or 6 - index % 7) + left
      wanted[index + 1] = y >= 0 and y < 5 and x >= 0 and x < 7 and math.floor(index / 35) * 35 + y * 7 + x + 1 or 0
    end
    known[table.concat(wanted, " ")] = choice
  end
  local function draw(dtype, positions, epoch)
    local images = ddprt_.tensor(pixels, { dtype = dtype }):view(2, 5, 7):expand(1000, 2, 5, 7)
    local set, choices = ddprt_.data.dataset(images, ddprt_.zeros(1000), { augment = { crop = 2, flip = true } }), {}
    local batch = set:batch(ddprt_.tensor(positions, { dtype = "i32" }), { epoch = epoch })
    for index, image in ipairs(batch:view(-1, 70):totable()) do
      choices[index] = assert(known[table.concat(image, " ")], "that is no crop of the image")
    end
    return choices
  end
  local all = {}
  for position = 0, 999 do
    all[position + 1] = position
  end
  for _, dtype in ipairs { "u8", "f16", "f32", "i64" } do
    drawn[dtype] = draw(dtype, { 999, 3, 500, 4, 5, 6 }, 1)
  end
  return { first = draw("u8", all, 1), second = draw("u8", { unpack(all, 1, 100) }, 2), few = drawn }
end

local on_cpu
devices.describe("crop and flip", function(device)
  it("draws every choice alike, from the epoch and the sample alone", function()
    on_cpu = on_cpu or crops_drawn(ddprt)
    local drawn = device == devices.cpu and on_cpu or process.ranks(1, crops_drawn, device)[1]
    assert.are.same(on_cpu, drawn)
    local first, times, chi_square, repeats = drawn.first, {}, 0, 0
    for _, few in pairs(drawn.few) do
      assert.are.same({ first[1000], first[4], first[501], first[5], first[6], first[7] }, few)
    end
    for index, choice in ipairs(first) do
      times[choice], repeats = (times[choice] or 0) + 1, repeats + (drawn.second[index] == choice and 1 or 0)
    end
    for choice = 0, 49 do
      chi_square = chi_square + (times[choice] - 20) ^ 2 / 20
    end
    assert.is_true(chi_square < 85.4) -- the 99.9th percentile, for 49 degrees of freedom
    assert.is_true(repeats < 10) -- 2 are expected
  end)
end)
