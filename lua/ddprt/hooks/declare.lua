return require("ddprt.declare").hook
