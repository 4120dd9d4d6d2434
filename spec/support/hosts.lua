--- Ranks that are set apart, as on hosts of their own.
local process = require "spec.support.process"

local hosts = {}

--- What a user's own mpirun needs here.
hosts.MPIRUN_ENV = {
  OMPI_ALLOW_RUN_AS_ROOT = 1,
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1,
  OMPI_MCA_plm_rsh_agent = "",
  OMPI_MCA_pml = "ob1",
  OMPI_MCA_btl = "self,vader",
}

--- Runs ddprt under mpirun, each rank in a new folder of its own, and returns the result and the folders. Only rank 0's
--- gets `files`, given by name. `last_prefix` is a list of words to run the last rank under.
function hosts.ddprt(count, files, words, last_prefix)
  local command, folders = { "mpirun", "--oversubscribe" }, {}
  for index = 1, count do
    folders[index] = process.folder()
    local parts = {
      { "-n", 1, "env", "-C", folders[index] },
      index == count and last_prefix or {},
      { process.executable, unpack(words) },
      { "--threads", 1, index < count and ":" or nil },
    }
    for _, part in ipairs(parts) do
      table.move(part, 1, #part, #command + 1, command)
    end
  end
  for name, text in pairs(files) do
    process.write(folders[1] .. "/" .. name, text)
  end
  return process.execute(command, { env = hosts.MPIRUN_ENV }), folders
end

function hosts.can_be_named()
  return process.execute({ "unshare", "--map-root-user", "--uts", "true" }).code == 0
end

--- Runs ddprt under mpirun with a rank for each letter of `names`, which is all that it knows its host by. Raises
--- unless that succeeds.
function hosts.named(names, words, env)
  local rename = 'hostname "$(echo "$0" | cut -c $((OMPI_COMM_WORLD_RANK + 1)))" && exec "$@"'
  local command = { "unshare", "--map-root-user", "mpirun", "--oversubscribe", "--bind-to", "none", "-n", #names }
  for _, part in ipairs { { "unshare", "--uts", "sh", "-c", rename, names, process.executable }, words } do
    table.move(part, 1, #part, #command + 1, command)
  end
  table.move({ "--threads", 1 }, 1, 2, #command + 1, command)
  local all = { TMPDIR = process.folder(), OMPI_MCA_osc = "sm", OMPI_MCA_btl_vader_single_copy_mechanism = "none" }
  for _, variables in ipairs { hosts.MPIRUN_ENV, env or {} } do
    for name, value in pairs(variables) do
      all[name] = value
    end
  end
  return process.expect_success(process.execute(command, { env = all }))
end

return hosts
