--- Files in the formats that ddprt reads, written with no help from it.
local expect = require "spec.support.expect"
local ffi = require "ffi"
local process = require "spec.support.process"

local support = {}

function support.packed(ctype, values, is_big_endian)
  local parts = {}
  for index, value in ipairs(values) do
    local bytes = ffi.string(ffi.new(ctype .. "[1]", value), ffi.sizeof(ctype))
    parts[index] = is_big_endian and bytes:reverse() or bytes
  end
  return table.concat(parts)
end

function support.idx(shape, bytes, code)
  return "\0\0" .. string.char(code or 8, #shape) .. support.packed("uint32_t", shape, true) .. bytes
end

--- `shape` is the inside of a Python tuple. The data starts at byte 128, as numpy has it, or `shift` bytes later.
function support.npy(descr, shape, bytes, options)
  local order = options and options.fortran and "True" or "False"
  local text = ("{'descr': '%s', 'fortran_order': %s, 'shape': (%s), }"):format(descr, order, shape)
  text = text .. (" "):rep(117 + (options and options.shift or 0) - #text) .. "\n"
  return "\147NUMPY\1\0" .. support.packed("uint16_t", { #text }) .. text .. bytes
end

--- llm.c's header of 256 int32, which starts with `fields`.
function support.llmc(fields, bytes)
  return support.packed("int32_t", fields) .. ("\0"):rep(1024 - 4 * #fields) .. bytes
end

function support.gzipped(bytes)
  return process.expect_success(process.execute { "gzip", "-1c", process.file("plain", bytes) }).stdout
end

local folder, written = process.folder(), 0

--- As `process.file`, without a process for each.
function support.file(name, bytes)
  written = written + 1
  return process.write(("%s/%d-%s"):format(folder, written, name), bytes)
end

--- Every sample of a data set, as lists of inputs and of labels.
function support.all(set, options)
  local positions = {}
  for index = 1, set.count do
    positions[index] = index - 1
  end
  local inputs, labels = set:batch(require("ddprt").tensor(positions, { dtype = "i32" }), options)
  return inputs:totable(), labels:totable()
end

--- Expects `action` to raise a message with each of the parts.
function support.refuses(action, ...)
  expect.refusal({ ... }, action)
end

return support
