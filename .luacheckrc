-- For the scripts as scripts/lint-lua puts them together.
files['target/lua/redis'] = {
  std = 'lua51',
  read_globals = {'redis', 'struct', 'KEYS', 'ARGV'},
  not_globals = {'io', 'os', 'debug', 'package', 'require', 'module', 'dofile', 'loadfile', 'print'},
  ignore = {'581'}, -- `not (a <= b)` also holds for the NaN of a damaged row, and `a > b` does not.
}
files['target/lua/wrk'] = {std = 'luajit', globals = {'wrk', 'init', 'request', 'done'}}
