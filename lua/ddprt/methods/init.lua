--- The built-in methods. Each name is a constructor.
return {
  demo = require "ddprt.methods.demo",
  sparseloco = require "ddprt.methods.sparseloco",
}
