return require "ddprt.ffi.changes"
