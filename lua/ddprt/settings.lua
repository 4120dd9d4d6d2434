--- What the command line has set for the scripts that it runs, and what they have made of it.
local settings = {}

--- Values that replace a job's own.
---@type table<string, any>
settings.overrides = {}

--- The parsed command line.
---@type table<string, any>
settings.flags = {}

--- The name of the declared method that the last job has as its own key.
---@type string?
settings.method_name = nil

--- What a host calls the flags that it has arguments for; nil under the command.
---@type table<string, string>?
settings.spellings = nil

--- A message with the host's names in place of the flags.
---@param text string
---@return string
function settings.spell(text)
  return (text:gsub("%-%-[%a-]+", settings.spellings or {}))
end

--- By path, the text that a host has given for a user's file.
---@type table<string, string>
settings.texts = {}

--- Whether any job has started, any with an `out`, and any from a checkpoint.
settings.started = { any = false, with_out = false, resumed = false }

--- The seed that the script is being run a second time with, if it is.
---@type integer?
settings.rerun_seed = nil

--- The length of the job that has finished in a folder, by the folder's real path.
---@type table<string, { steps: integer?, epochs: integer? }>
settings.finished_in = {}

--- What `--set` gave that no script has read yet, which may be a misspelling. A value may be nil. A name is mentioned
--- once a file or an expression has been loaded that has it after a dot or a quote.
---@type table<string, { value: any, is_mentioned: boolean? }>
settings.unread = {}

--- `ddprt.args`: what `--set` gave, by name.
---@type table<string, any>
settings.args = setmetatable({}, {
  __index = function(args, name)
    local setting = settings.unread[name]
    if not setting then return nil end
    args[name], settings.unread[name] = setting.value, nil
    return setting.value
  end,
})

return settings
