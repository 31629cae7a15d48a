# What general rules cannot infer about particular programs' logs: numbers that have no label or
# unit, private level names, and multi-line layouts. docs/formats.md describes the keys and the
# pattern syntax. The first pattern that matches a line is used.

# Prefixes

docker-compose:
  prefixes: ['{service} | ', '{service} |$']
kubectl:
  prefixes: '[pod/{pod}/{container}] '
pm2:
  prefixes: '{:int}|{service} | '

# Proxies, load balancers and web servers

haproxy:
  lines:
    - '{client}:{:int} [{}] {frontend} {backend}/{server} {:int}/{:int}/{:int}/{:int}/{latency_ms:int} {status:int} {bytes:int} '
    - '...]: {client}:{:int} [{}] {frontend} {backend}/{server} {:int}/{:int}/{:int}/{:int}/{latency_ms:int} {status:int} {bytes:int} '
    - '{client}:{:int} [{}] {frontend} {backend}/{server} {:int}/{:int}/{duration_ms:int} {bytes:int} '
    - '...]: {client}:{:int} [{}] {frontend} {backend}/{server} {:int}/{:int}/{duration_ms:int} {bytes:int} '
envoy:
  lines:
    - '...Z] "{method} {path} {}" {status:int} {flags} {:int} {bytes:int} {latency_ms:int} {} "'
    - '...Z] "{method} {path} {}" {status:int} {flags} {} {} "{:text}" {:int} {bytes:int} {latency_ms:int} '
    - '...Z] "{method} {path} {}" {status:int} {flags} {} {:int} {bytes:int} {latency_ms:int} {} "'
    - '...Z] "{method} {path} {}" {status:int} {flags} "{:text}" "{:text}" {:int} {bytes:int} {latency_ms:int} '
  keys: [response_code, duration, bytes_sent]
  units: {duration: ms, upstream_service_time: ms}
aws-load-balancer:
  lines:
    - '{} {}Z app/{} {client}:{:int} {} {:number} {latency_s:number} {:number} {status:int} {} {:int} {bytes:int} "'
    - '{}Z {} {client}:{:int} {} {:number} {latency_s:number} {:number} {status:int} {} {:int} {bytes:int} "'
aws-network-load-balancer:
  lines: 'tls {:number} {} net/{} {} {client}:{:int} {} {duration_ms:int} '
nginx-proxy-manager:
  lines: '[{} {}] {} {} {status:int} - {method} {:http|https} {host} "{path}" '
aws-s3:
  lines: '... REST.{} {} "{method} {path} {}" {status:int} {} {bytes} {} {latency_ms:int} '
squid:
  lines: '{:int}.{:int} {latency_ms:int} {client} {result}/{status:int} {bytes:int} {method} {path} '
nginx:
  keys: request_time
  units: {request_time: s, upstream_response_time: s, upstream_connect_time: s, upstream_header_time: s}
traefik:
  keys: [DownstreamStatus, Duration]
  units: {Duration: ns, OriginDuration: ns, Overhead: ns}
  ids: RequestCount
caddy:
  keys: [request.method, request.uri, duration]
  units: {duration: s}
cloudflare:
  keys: EdgeStartTimestamp
  rename: {EdgeStartTimestamp: time}

# Application servers and frameworks

uwsgi:
  lines: '[pid: ...bytes}} [{time:text}] {method} {path} => generated {bytes:int} bytes in ...(HTTP/{} {status:int})'
rails:
  lines: '...Completed {status:int} ... in {:number}ms'
spring:
  lines: '...DispatcherServlet ...Completed {status:int} '
common-log-in-a-message:  # Actix, Puma, aiohttp and Gunicorn behind a logger's header
  lines:
    - '...HTTP/{}" {status:int} {bytes} {latency:number}$'
    - '...HTTP/{}" {status:int} {bytes} "{:text}" "{:text}" {latency:number}$'
daphne:
  lines: '...HTTP {method} {path} {status:int} [{latency_s:number}, '
django-sql:
  lines: '...({duration_s:number}) {:SELECT|INSERT|UPDATE|DELETE} '
phoenix:
  lines: '...] {:Sent|Chunked} {status:int} in '
openstack-wsgi:
  lines: '..." status: {status:int} len: {bytes:int} time: {latency_s:number}'
oslo-log:  # a line of a traceback has no request context, which starts with [
  wrappers:
    - '{:int}-{:int}-{:int} {} {:int} ERROR {}.{} [instance: {}] {message:text}'
    - '{:int}-{:int}-{:int} {} {:int} ERROR {}.{} ['
    - '{:int}-{:int}-{:int} {} {:int} ERROR {}.{} {message:text}'
sidekiq:
  lines: '... elapsed={:number} INFO: '
  units: {elapsed: s}
php:
  lines:
    - 'PHP {level:Notice|Deprecated|Warning|Fatal|Parse}'
    - '[{:text}] PHP {level:Notice|Deprecated|Warning|Fatal|Parse}'
  levels: {Deprecated: warning, Parse: critical}
  continuations:
    - '...PHP Stack trace:'
    - '...] PHP {:int}. '
    - 'Stack trace:$'
    - '#{:int} {:/|[internal function]}'
    - '#{:int} {{main}}'
    - ' thrown in /'
php-fpm-slow:
  continuations: ['script_filename = ', '[0x{}] {} {}:{:int}$']
nextcloud:
  keys: [reqId, app, level]
  levels: {0: debug, 1: info, 2: warning, 3: error, 4: critical}
heroku:
  lines: '...]: at={level:info|warning|error} '
passenger:
  lines: '[ {level:D|I|N|W|E|C} {:int}-{:int}-{:int} '
  levels: {N: info, C: critical}

# Databases and queues

couchdb:
  lines: '... <{:int}.{:int}.{:int}> ... {method:GET|POST|PUT|DELETE|HEAD} {path} {status:int} ok {latency_ms:int}$'
postgresql:
  continuations: '... {:DETAIL:  |HINT:  |CONTEXT:  |STATEMENT:  |QUERY:  |LOCATION:  }'
postgresql-csv:
  lines:
    - '...,{level:LOG|INFO|NOTICE|WARNING|ERROR|FATAL|PANIC|DEBUG},{sqlstate},"{message:text}",'
    - '...,{level:LOG|INFO|NOTICE|WARNING|ERROR|FATAL|PANIC|DEBUG},{sqlstate},"{message:text}$'
mysql-slow:
  preambles:
    - '# Query_time: {query_time_s:number} Lock_time: {lock_time_s:number} Rows_sent: {rows_sent:int} Rows_examined: {rows_examined:int}'
    - '# {:Time:|User@Host:|Schema:|Filesort:|explain:|No InnoDB} '
    - '# {}_{}: '
    - 'SET timestamp={time:int};'
    - 'use {database};$'
mysql:
  lines: '...Z {:int} [System] '
  default_level: info
mongodb:
  keys: [t.$date, s, c]
  rename: {s: level}
  levels: {D1: debug, D2: debug, D3: debug, D4: debug, D5: debug}
  lines: '{:int}-{:int}-{:int}T{} {level:I|W|E|F} {component} [{}] {message:text}'
redis:
  lines:
    - '{pid:int}:{role:M|S|C|X} {:int} {} {:int} {:int}:{} {level:.|-|*|#} {message:text}'
    - '{pid:int}:{role:M|S|C|X} {:int} {} {:int}:{} {level:.|-|*|#} {message:text}'
    - '[{pid:int}] {:int} {} {:int}:{} {level:*|#} {message:text}'
  levels: {'.': debug, '-': debug, '*': info, '#': warning}
erlang:
  preambles: '={level:INFO|WARNING|ERROR|CRASH|SUPERVISOR|PROGRESS} REPORT==== {time:text} ==='
  levels: {CRASH: error, SUPERVISOR: error, PROGRESS: info}
solr:
  lines: '... QTime={:int}'
  units: {QTime: ms}

# Runtimes and logging libraries

jvm-gc:
  lines: '... {duration_s:number} secs] [Times: '
java-util-logging:
  preambles: '{} {:int}, {:int} {:int}:{:int}:{:int} {:AM|PM} {logger}.{} {}$'
go:
  lines: 'gc {:int} @{:number}s {:int}%: {:number}+{mark_ms:number}+{:number} ms clock'
go-http:
  lines: '...http: panic serving '
  default_level: error
zerolog:
  lines: '{:int}:{:int}{:AM|PM} {level} '
logr:
  keys: [ts, caller, v]
  default_level: info
python-logging:
  keys: levelno
  rename: {levelno: level}
  levels: {10: debug, 20: info, 30: warning, 40: error, 50: critical}
loguru:
  keys: record.elapsed.seconds
  ids: record.elapsed.seconds
sqlalchemy:
  continuations: ['[SQL: ', '[parameters: ', '(Background on this error']
opentelemetry:
  keys: SeverityNumber
  rename: {SeverityNumber: level}
  levels: {1: debug, 5: debug, 9: info, 10: info, 13: warning, 17: error, 21: critical}
dotnet:
  preambles:
    - '{level:trce|dbug|info|warn|fail|crit}: {logger}[{:int}]$'
    - '{:int}{:text} {level:trce|dbug|info|warn|fail|crit}: {logger}[{:int}]$'
  exceptions: 'Unhandled {:e|E}xception'
  continuations: '--- End of '
serilog:
  keys: ['@t', '@mt']
  default_level: info
serilog-rendered:
  keys: ['@t', '@m']
  default_level: info
monolog:
  keys: [level, channel]
  levels: {100: debug, 200: info, 250: info, 300: warning, 400: error, 500: critical, 550: critical, 600: critical}
ruby:
  exceptions: '{}:{:int}:in ...({})$'
node:
  preambles: ['{:/|file:///}{}.{:js|mjs|cjs|ts}:{:int}$', 'node:{}:{:int}$']
  continuations: ['^', '}}$', 'Node.js v']
  default_level: error
rust:
  preambles: "thread '{:text}' ...panicked at {}:{:int}:{:int}:$"
  exceptions: "thread '{:text}' ...panicked at "
  continuations: ['note: run with `RUST_BACKTRACE', 'note: Some details are omitted']
  default_level: critical
elixir:
  exceptions: '** ({}) '
python-warnings:
  lines: '{}.py:{:int}: {:Deprecation|User|Runtime|Future|Resource|Syntax}Warning: '
  default_level: warning
bracketed-initials:  # Gitea, Beego and frp
  lines:
    - '{:int}{} [{level:T|D|I|W|E|C|F}] '
    - '{:int}{} {} [{level:T|D|I|W|E|C|F}] '
    - '{:int}/{:int}/{:int} {} {} [{level:T|D|I|W|E|C|F}] '
  levels: {T: debug, C: critical}
capnslog:  # etcd 3.3 and Rook
  lines: '{:int}-{:int}-{:int} {} {level:D|I|N|W|E|C} | {message:text}'
  levels: {N: info, C: critical}

# The system

labelled-duration:  # a bare number, whose unit is unknown
  lines: '...{:duration|Duration|elapsed|Elapsed|latency|Latency}: {duration:number}$'
rsyslog:
  lines:
    - '...message repeated {repeat_count:int} times: [ {message:text}]$'
    - '...message repeated {repeat_count:int} times: [{message:text}]$'
    - '...message repeated {repeat_count:int} time'
journald:
  keys: __REALTIME_TIMESTAMP
  rename: {PRIORITY: level}
  levels: {0: critical}
  ids: [_CAP_EFFECTIVE, ERRNO, N_RESTARTS]
gelf:
  keys: [short_message, version]
  levels: {0: critical}
auditd:
  lines: '...audit({time:number}:{:int}): '
  keys: [type, arch, syscall]
  ids: [a0, a1, a2, a3, arch, syscall, per, item, items, argc, dev, rdev, res, capability, family, cap_fp, cap_fi, cap_fe, cap_fver]
netfilter:
  lines: '...IN=... SRC={} DST='
  keys: [IN, SRC, DST]
  ids: [TTL, WINDOW, URGP, HOPLIMIT, FLOWLBL, TC, MARK]
dovecot:
  lines: '{:imap|pop3|lmtp|lda}(...: {level:Debug|Info|Warning|Error|Fatal|Panic}: '
samba:
  preambles: '[{:int}/{:int}/{:int} {}, {level:int}...] ....c:{:int}({})$'
  levels: {0: error, 1: warning, 2: info, 3: info, 4: debug, 5: debug, 6: debug, 10: debug}
glusterfs:
  lines: '[{:int}-{:int}-{:int} {:text}] {level:T|D|I|W|E|C} ['
  levels: {T: debug, C: critical}
icinga:
  lines: '[{:text}] {level:debug|notice|information|warning|critical}/{component}: {message:text}'
xorg:
  lines: '[...] ({level:II|WW|EE}) {message:text}'
  levels: {II: info, WW: warning, EE: error}
xferlog:  # vsftpd and ProFTPD
  lines: '...:{:int} {:int} {duration_s:int} {client} {bytes:int} ... {:a|b} _ {direction:i|o|d} '
postfix:
  lines: '... delay={:number}, delays='
  units: {delay: s}
