# A web server: its own metrics, its logs, and StatsD from the application. Alerts go to Slack.
sources:
  host:
    type: host
  nginx:
    type: file
    paths: [/var/log/nginx/access.log]
  auth:
    type: journald
    units: [ssh.service]
  app:
    type: statsd
    listen: udp://127.0.0.1:8125

sinks:
  ops:
    type: slack
    url: ${SLACK_URL}
