--- `--link`: a private loopback on which the kernel limits what each rank sends. Each rank gets an HTB class, and puts
--- its connections in it (runtime/mpi/slow_link.c).
local blame = require "ddprt.base.blame"
local process = require "ddprt.ffi.process"

local slow_link = {}

local MOST_RANKS = 1024

--- The kernel lets a whole packet, and a burst, through at once. If they took longer, small messages would be free.
local PACKET_SECONDS, BURST_SECONDS = 250e-6, 500e-6

--- A reduction's slice, with its header. Above this size Open MPI asks before it sends, and the link idles while the
--- answer queues behind other data.
local EAGER_BYTES = "1100000"

local FORBIDDEN = "--link: this system forbids a private network (%s). It needs root, or user namespaces, which a "
  .. "container, AppArmor or the setting user.max_user_namespaces may have turned off"

---@param format string a command of iproute2
---@param ... number
local function configure(format, ...)
  local command = format:format(...)
  local pipe = assert(io.popen(("PATH=$PATH:/usr/sbin:/sbin; %s 2>&1; echo $?"):format(command)))
  local output = pipe:read "*a"
  pipe:close()
  local code = tonumber(output:match "(%d+)\n$")
  if code == 127 then
    blame.raise("--link: the program %s is missing: install the package iproute2", command:match "%S+")
  elseif code ~= 0 then
    local problem = output:match "[^\n]*"
    blame.raise("--link: `%s` failed (%s); the kernel must allow it, and have the module sch_htb", command, problem)
  end
end

--- From now on, each of the ranks that this process launches sends no faster than this.
---@param bits_per_second number
---@param ranks integer
function slow_link.create(bits_per_second, ranks)
  if ranks > MOST_RANKS then blame.raise("--link takes at most %d ranks, not %d", MOST_RANKS, ranks) end
  local hosts = tonumber(os.getenv "SLURM_JOB_NUM_NODES") or 1
  if hosts > 1 then blame.raise("--link: the ranks must be on one host, but this allocation has %d", hosts) end
  local problem = process.enter_private_network()
  if problem then blame.raise(FORBIDDEN, problem) end

  local bytes_per_second = bits_per_second / 8
  local packet = math.min(math.max(bytes_per_second * PACKET_SECONDS, 1500), 65536)
  local burst = math.max(bytes_per_second * BURST_SECONDS, packet)
  configure("ip link set lo up mtu %.0f gso_max_segs 1 txqueuelen 10000", packet)
  configure "tc qdisc add dev lo root handle 1: htb"
  local add_class = "tc class add dev lo parent 1: classid 1:%x htb rate %.0fbit burst %.0f cburst %.0f quantum 65536"
  for class = 1, ranks do
    configure(add_class, class, bits_per_second, burst, burst)
  end

  process.set_environment {
    OMPI_MCA_pml = "ob1",
    OMPI_MCA_btl = "self,tcp",
    OMPI_MCA_btl_tcp_if_include = "lo",
    OMPI_MCA_btl_tcp_if_exclude = false,
    OMPI_MCA_coll = "^sm,han,hcoll,ucc",
    DDPRT_SHARED_MEMORY = "0",
    DDPRT_NCCL = "0", -- NCCL opens its sockets later, so they would be in no class
    DDPRT_LINK_CLASSES = "1",
  }
  process.set_defaults { OMPI_MCA_btl_tcp_eager_limit = EAGER_BYTES, OMPI_MCA_btl_tcp_max_send_size = EAGER_BYTES }
end

return slow_link
