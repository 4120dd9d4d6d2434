--- Makes all the ranks of a job in this process, on one thread and with no MPI. The C side is in transport/.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"

ffi.cdef "bool *local_transport_open(ddprt_comm **roots, int size);"
local transport = ffi.load(library.folder "modules" .. "/../liblocal_transport.so")

local local_transport = {}

--- Returns a list of `ddprt_comm *`, rank 0's first, and a function that makes the transport fail from then on.
--- A wait for work that another rank has not queued fails after `timeout` seconds.
function local_transport.ranks(size, timeout)
  local roots, handles = ffi.new("ddprt_comm *[?]", size), {}
  local is_broken = transport.local_transport_open(roots, size)
  assert(is_broken ~= nil, "the local transport takes from 1 to 16 ranks")
  for rank = 0, size - 1 do
    handles[rank + 1] = roots[rank]
    library.try(nil, library.C.ddprt_comm_set_timeout(roots[rank], timeout or 60))
  end
  return handles, function()
    is_broken[0] = true
  end
end

return local_transport
