--- So far on this rank: the bytes that it has handed to collectives, and how many it has made, the runtime's own too.
return function()
  local totals = require("ddprt").world()._rank_state.totals
  return tonumber(totals.payload_nbytes), tonumber(totals.collectives)
end
