--- The built-in methods. Each name is a constructor.
return {}
