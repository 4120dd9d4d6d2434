--- Copies the first samples of Fashion-MNIST: slice.lua FROM TO TRAINING_SAMPLES TEST_SAMPLES
local from, to = arg[1], arg[2]

--- The bytes of an IDX file, gzipped or not.
---@param path string
---@return string
local function read(path)
  local plain = io.open(path, "rb")
  local file = plain or assert(io.popen("gzip -dc '" .. path:gsub("'", "'\\''") .. ".gz'"))
  local bytes = file:read "*a"
  file:close()
  return bytes
end

---@param name string
---@param samples integer under 65,536
---@param header_nbytes integer
---@param sample_nbytes integer
local function slice(name, samples, header_nbytes, sample_nbytes)
  local bytes, last = read(from .. "/" .. name), header_nbytes + samples * sample_nbytes
  if #bytes < last then
    io.stderr:write(("error: %s/%s is missing, or has fewer than %d samples\n"):format(from, name, samples))
    os.exit(1)
  end
  local file = assert(io.open(to .. "/" .. name, "wb"))
  assert(file:write(bytes:sub(1, 4), string.char(0, 0, math.floor(samples / 256), samples % 256), bytes:sub(9, last)))
  assert(file:close())
end

for split, samples in pairs { train = tonumber(arg[3]), t10k = tonumber(arg[4]) } do
  slice(split .. "-images-idx3-ubyte", samples, 16, 28 * 28)
  slice(split .. "-labels-idx1-ubyte", samples, 8, 1)
end
