import base64
import random

import pytest

from isolarm.util.masking import (
    is_secret_name,
    mask_label_value,
    mask_metric_name,
    mask_secrets,
    to_printable,
)

SECRET = "hunter2Zq"


@pytest.mark.parametrize(
    "line",
    [
        "login password={} ok",
        "login PASSWORD: {}",
        "db_password = '{} and more' next",
        '{{"user": "bob", "password": "a \\" {}", "n": 1}}',
        '{{"msg": "body {{\\"apiKey\\":\\"{}\\"}}"}}',
        "{{'secret': b'{}'}}",
        "params[password]={}",
        ':token => "{}"',
        "passwd=a,b;{} next",
        "AWS_SECRET_ACCESS_KEY={}",
        "X-Api-Key: {}",
        "Authorization: Bearer {}",
        "authorization: Digest username=a, response={}",
        "sent Basic {}==",
        "Cookie: theme=dark; sid={}",
        "connect postgres://app:{}@db:5432/main",
        "connect redis://:a/b@{}@db",
        "clone https://{}@example.org/repo",
        'GET /reset?code={}&x=1 HTTP/1.1" 200',
        "GET /?{}",
        "next=%2Flogin%3Fpassword%3D{}",
        "run --password {} --verbose",
        "curl -s -u bob:{} http://example.org",
        "mysql -u root -p{} main",
        "CREATE USER bob IDENTIFIED BY '{}'",
        "ALTER USER bob PASSWORD E'{}'",
        "Server=db;Password=my {};Database=main",
        "sshpass -p {} ssh web",
        "docker login -u bob -p {} example.org",
        "redis-cli -h db -a {} ping",
        '[0 10.0.0.1:5] "AUTH" "{}"',
        "dial app:{}@tcp(db:3306)/main",
        "form [('user', 'bob'), ('password', '{}')]",
        '{{"name":"DB_PASSWORD","value":"{}"}}',
        '<input name="password" value="{}">',
        "using hvs.{}abcdefghijklmnop",
        "the password is {}",
        "invalid token {}",
        "<password>{}</password>",
        "mail to {}@example.org bounced",
        "mail to <a.b+{}@mail.example.co.uk>",
        "with eyJhbGciOiJIUzI1NiJ9.{}.c2ln",
        "using ghp_{}abcdefghijkl",
        "using sk_live_{}abcd",
        "post https://hooks.slack.com/services/T0/B0/{}",
        "-----BEGIN RSA PRIVATE KEY-----\nMIIE\n{}\n-----END RSA PRIVATE KEY-----",
        "cookies={{'theme': 'dark', 'cart': '{}'}} next",
        'Cookie: theme="dark"; cart={}',
        '{{"cookie": ["theme=dark", "cart={}"]}}',
        "cookie_header=theme=dark; cart={}",
        "headers [('Cookie', 'theme=dark; cart={}')]",
        '{{"password": {{"old": "}}", "new": "{}"}}, "n": 1}}',
        '{{"credentials": [{{"a": [1]}}, {{"b": "{}"}}]}}',
        "secret=map[a:b c:{}]",
        "secret=" + "[" * 9 + "]" * 5 + " {}",
        "password_new={}",
        '{{"passwordRepeat": "{}"}}',
        "token_old={}",
        "userPin={}",
        "session={}",
        '{{"session": "{}"}}',
        "connect.sid={}",
        '{{"cardNumber": "{}"}}',
        "cardCvv={}",
        "cvc2: {}",
        "security_code={}",
        "body=%7B%22password%22%3A%22a%20{}%22%7D",
        "user%5Bpassword%5D={}",
        "db=postgres%3A%2F%2Fapp%3A{}%40db",
        "next=%252Flogin%253Fcode%253D{}",
        "header=Bearer%20{}",
        "{{&quot;password&quot;:&quot;{}&quot;}}",
        "jdbc:oracle:thin:app/{}@//db:1521/main",
        'jdbc:oracle:oci:app/"a@ {}"@db',
        "sqlplus -S app/{}@db",
        "post https://x.webhook.office.com/webhookb2/3f2a9c1e-7b44-4d0a-9e21-0c5d8a7b6f10@a/{}",
        "post https://x.logic.azure.com/workflows/1/triggers/manual/paths/invoke?sp=1&sig={}",
        "post https://chat.example.org/hooks/abcdefghijklmnop1{}",
        'SET "api_token" = $1  [["api_token", "{}"], ["id", 4]]',
        "pass\x00word={}",
        "\x1b[1mpassword\x1b[0m={}",
    ],
)
def test_secrets_are_masked(line):
    masked = mask_secrets(line.format(SECRET))
    assert SECRET not in masked
    assert "***" in masked


@pytest.mark.parametrize(
    "line",
    [
        "Failed password for root from 203.0.113.7 port 4242 ssh2",
        "pam_unix(sshd:auth): check pass; user unknown",
        "bob : TTY=pts/0 ; PWD=/home/bob ; USER=root ; COMMAND=/bin/ls",
        "token expired after 30s, prompt_tokens=812",
        "Started getty@tty1.service",
        "Basic authentication is off",
        "GET http://example.org:8080/a/b 200",
        "at org.example.AbstractSingletonProxyFactoryBean.getObjectForBeanInstance",
        "request 3f2a9c1e-7b44-4d0a-9e21-0c5d8a7b6f10 at da39a3ee5e6b4b0d3255bfef95601890afd80709",
        "cannot open session: timed out",
        '{"session": {"duration": 5}, "password_length": 12, "secret_name": "db", "span": 1}',
        "GET /hooks/pre-receive and /files/a%20b%2Fc at 100% &amp; more",
        "jdbc:oracle:thin:@//db:1521/main",
        "at 1773478801000004 order 4111111111111112 ratio 0.4111111111111111",
        "opened /Users/Ann/Library/Caches/CloudKit/Assets",
    ],
)
def test_text_without_secrets_is_unchanged(line):
    assert mask_secrets(line) == line


def test_text_around_secret_is_unchanged():
    assert (
        mask_secrets("user=bob password=x1, from=10.0.0.1")
        == "user=bob password=***, from=10.0.0.1"
    )
    assert mask_secrets('"GET /a?b=c HTTP/1.1" 200') == '"GET /a?*** HTTP/1.1" 200'
    assert mask_secrets("amqp://u:p@broker/1") == "amqp://***@broker/1"


def test_unnamed_random_keys_are_masked():
    keys = [base64.b64encode(random.Random(seed).randbytes(30)).decode() for seed in range(500)]
    assert sum(mask_secrets(f"got {key}") == "got ***" for key in keys) >= 490


@pytest.mark.parametrize(
    "number",
    ["4111111111111111", "4111-1111-1111-1111", "5555 5555 5555 4444 737", "3782 822463 10005"],
)
def test_card_numbers_are_masked(number):
    assert mask_secrets(f"charged {number}, ok") == "charged ***, ok"


def test_nested_value_is_masked_up_to_its_end():
    assert mask_secrets('{"password": {"a": ["]"]}, "n": 1}') == '{"password": ***, "n": 1}'


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("server", "postgresql://app:pw@db:5432/main", "postgresql://***@db:5432/main"),
        ("api_key", "abc", "***"),
        ("instance", "auth:8080", "auth:8080"),
        ("instance", "http://token:8080/health", "http://token:8080/health"),
        ("key", "queue_length", "queue_length"),
    ],
)
def test_label_values(name, value, expected):
    assert mask_label_value(name, value) == expected


def test_metric_names():
    assert mask_metric_name("auth:errors:rate5m") == "auth:errors:rate5m"
    assert mask_metric_name("up.redis://:pw@cache") == "up.redis://***@cache"


def test_control_characters_are_removed():
    text = "a\x1b[31mb\x1b]0;title\x07c\x00\x9b\udc80\u202ed\r\n\te"
    assert to_printable(text) == "abcd e"


def test_secret_field_names_are_detected():
    assert all(map(is_secret_name, ["password", "req.headers.authorization", "apiKey", "api_key"]))
    assert all(map(is_secret_name, ["password.new", "cookies.cart", "card.cardCvv", "session"]))
    assert not any(map(is_secret_name, ["session.duration", "password_length", "auth.user"]))
    assert not any(map(is_secret_name, ["monkey", "bypass", "author", "tokens"]))


@pytest.mark.parametrize(
    "unit",
    [
        *("a", "a.", "a@", "a@a.", "://", "://a:", "token ", "key=[", '\\"', "--", "\x1b]", "aB3"),
        *("a:@tcp(", ";pwd=", "sshpass ", "('key',"),
        *("%25", "a%41 ", "&#", "/hooks/", "jdbc:oracle:a:", "4111 ", "key={", "passwordA", "['a"),
        *('cookie="', "sid:", "sqlplus a/", "key=a "),
    ],
)
def test_long_repetitive_text_is_fully_masked(unit):
    # A quadratic-time pattern would take minutes on this input.
    assert SECRET not in mask_secrets(unit * (60_000 // len(unit)) + f" password={SECRET}")
