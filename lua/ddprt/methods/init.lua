--- The built-in methods. Each name is a constructor.
return {
  demo = require "ddprt.methods.demo",
  desloc = require "ddprt.methods.desloc",
  diloco = require "ddprt.methods.diloco",
  dion = require "ddprt.methods.dion",
  muloco = require "ddprt.methods.muloco",
  sparseloco = require "ddprt.methods.sparseloco",
}
