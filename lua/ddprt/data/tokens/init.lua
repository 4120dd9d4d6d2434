--- `ddprt.data.tokens`: token files as samples for a language model, each window labelled with the tokens that follow.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local files = require "ddprt.ffi.files"
local new_stream = require "ddprt.ffi.token_stream"
local new_windows = require "ddprt.data.tokens.windows"
local order = require "ddprt.data.order"
local real_path = require("ddprt.ffi.library").real_path
local split = require "ddprt.data.split"
local token_file = require "ddprt.data.tokens.file"

local CONTEXT = 128
local PATH = check.kind("a path or a pattern", check.string.test)
local OPTIONS = {
  context = { kind = check.count },
  test = { kind = check.either(split.fraction, PATH) },
  test_tokens = { kind = check.count },
  dtype = { kind = token_file.dtype },
  vocabulary = { kind = check.whole_between(1, 2 ^ 24), default = false },
}

--- A name that exists stands for itself, whatever characters it has. So does a folder before a pattern.
---@param pattern string
---@return string[]
local function paths_of(pattern)
  if files.exists(pattern) then return { pattern } end
  local folder, rest = "", pattern
  for stop = 1, #pattern do
    if pattern:sub(stop, stop) == "/" and files.exists(pattern:sub(1, stop)) then
      folder, rest = pattern:sub(1, stop), pattern:sub(stop + 1)
    end
  end
  if not rest:find "[*?[]" and not pattern:find "^~" then return { pattern } end
  local paths = files.matching(folder:gsub("[*?[\\~]", "\\%0") .. rest)
  if #paths == 0 then blame.raise("no file matches %s", pattern) end
  return paths
end

--- A file of another layout among the shards is a stray, or has lost its header.
---@param paths string[]
---@param dtype string?
---@return ddprt.TokenStream
---@return integer? row
local function open(paths, dtype)
  local headers = {}
  for index, path in ipairs(paths) do
    headers[index] = token_file.header(path, dtype)
    -- A last shard may have one row, which by itself would be a list.
    local shape = headers[index].shape
    local is_one_row = shape[1] == 1 and shape[2] ~= nil and shape[2] == headers[1].row
    if headers[index].layout ~= headers[1].layout and not is_one_row then
      local format = "%s is %s, but %s is %s: the files of a pattern must be alike"
      blame.raise(format, paths[1], headers[1].layout, path, headers[index].layout)
    end
  end
  return new_stream(paths, headers), headers[1].row
end

--- All the windows of some files.
---@param name string their pattern
---@param paths string[]
---@param chosen table
---@param least integer windows
---@return ddprt.WindowLayout
local function lay_out(name, paths, chosen, least)
  local stream, row = open(paths, chosen.dtype)
  local context = chosen.context or row and row - 1 or CONTEXT
  if row and row ~= context + 1 then
    local format = "%s has rows of %d tokens, which are samples for a context of %d, not %d: to cut them anew, save "
      .. "the array flat"
    blame.raise(format, name, row, row - 1, context)
  end
  local count = row and stream.count / row or math.floor((stream.count - 1) / context)
  if count < least then
    blame.raise("%s has %.0f tokens, but a context of %d needs %.0f", name, stream.count, context, least * context + 1)
  end
  local stride, vocabulary = row or context, chosen.vocabulary
  return { stream = stream, first = 0, count = count, context = context, stride = stride, vocabulary = vocabulary }
end

---@param name string
---@param all ddprt.WindowLayout
---@param first integer window
---@param count integer
---@return ddprt.Dataset
local function set_of(name, all, first, count)
  if count > order.MOST_SAMPLES then
    local format = "%s has %.0f windows of %d tokens, but a data set can have at most %d: take a longer context, or "
      .. "fewer files"
    blame.raise(format, name, count, all.context, order.MOST_SAMPLES)
  end
  return dataset.of_windows(new_windows {
    stream = all.stream,
    first = first * all.stride,
    count = count,
    context = all.context,
    stride = all.stride,
    vocabulary = all.vocabulary,
  })
end

---@param train string[]
---@param test string[]
local function expect_apart(train, test)
  local is_trained_on = {}
  for _, path in ipairs(train) do
    is_trained_on[real_path(path) or path] = true
  end
  for _, path in ipairs(test) do
    if is_trained_on[real_path(path) or false] then
      blame.raise("%s would be both trained on and tested: narrow the pattern, or give a fraction as test", path)
    end
  end
end

---@class ddprt.TokenOptions
---@field context? integer
---@field test? number|string the fraction at the end, or other files
---@field test_tokens? integer the most of those that a test reads
---@field dtype? string of files with no header
---@field vocabulary? integer

--- Inputs and labels are i32 of shape [samples, context].
---@param path string or a pattern
---@param options? ddprt.TokenOptions
---@return ddprt.Datasets
return function(path, options)
  local chosen = check.options("tokens", options, OPTIONS)
  local paths, test = paths_of(check.value("tokens: the path", path, PATH)), chosen.test or 0
  if test == 0 and chosen.test_tokens then blame.raise "tokens: test_tokens limits the test set, so it needs test" end
  local fraction = type(test) == "number" and test or 0
  local all = lay_out(path, paths, chosen, fraction > 0 and 2 or 1)
  local trained = all.count - split.test_count(all.count, fraction)
  local train = set_of(path, all, 0, trained)
  if test == 0 then return { train = train } end

  local most = math.floor((chosen.test_tokens or math.huge) / all.context)
  if most == 0 then
    blame.raise("tokens: test_tokens is %d, which is under the context of %d", chosen.test_tokens, all.context)
  end
  if fraction > 0 then
    return { train = train, test = set_of(path, all, trained, math.min(all.count - trained, most)) }
  end
  local test_paths = paths_of(test)
  expect_apart(paths, test_paths)
  chosen.context = all.context
  local held_out = lay_out(test, test_paths, chosen, 1)
  return { train = train, test = set_of(test, held_out, 0, math.min(held_out.count, most)) }
end
