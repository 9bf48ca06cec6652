"""`register_file_secrets` and `is_secret_file`. Registration is process-wide, so it runs in a forked process."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support.canaries import PRIVATE_KEY, TOKEN, generate_token

from cleveragents.core import redaction

RANDOM_SECRET = generate_token("file value", 24)
# The path, the content with VALUE as the secret's placeholder, and the expected label.
FORMATS = [
    (".env", "PORT=80\nDB_PASSWORD=VALUE\n", "DB_PASSWORD"),
    (".env", "DB_PASSWORD=VALUE", "DB_PASSWORD"),
    (".env.local", "DB_PASSWORD = 'VALUE'\n", "DB_PASSWORD"),
    ("api/.env", "DB_PASSWORD=VALUE # rotated in May\n", "DB_PASSWORD"),
    (".env", "# OLD_PASSWORD=VALUE\n", "OLD_PASSWORD"),
    (".env", "CONNECTION=Server=db;Password=VALUE;Pooling=true\n", "Password"),
    (".envrc", 'export API_TOKEN="VALUE" # comment\n', "API_TOKEN"),
    (".envrc", "export DB_PASS=VALUE DB_PORT=5432\n", "DB_PASS"),
    (".npmrc", "//registry.invalid/:_authToken=VALUE\n", "_authToken"),
    (".pypirc", "[pypi]\nusername = __token__\npassword = VALUE\n", "password"),
    (".netrc", "machine git.invalid login me password VALUE\n", "password"),
    (".pgpass", "db.invalid:5432:app:me:VALUE\n", "password"),
    ("secrets.yaml", "db:\n  password: VALUE\n  port: 5432\n", "password"),
    ("secrets.yaml", "db: {user: me, password: VALUE}\n", "password"),
    ("secrets.yaml", "password: |\n  VALUE\nport: 5432\n", "password"),
    ("config.local.json", '{"auth":{"user":"me","apiKey":"VALUE"}}', "apiKey"),
    ("config.local.json", '{\n  "auth": {\n    "clientSecret": "VALUE",\n  }\n}\n', "clientSecret"),
    ("app.toml", '[db]\npassword = """VALUE"""\n', "password"),
    ("app.ini", "[db]\npassword = VALUE ; comment\n", "password"),
    ("app.properties", "spring.datasource.password=VALUE\n", "spring_datasource_password"),
    ("settings.xml", "<server><password>VALUE</password></server>\n", "password"),
    ("local_settings.py", 'SECRET_KEY = "VALUE"\n', "SECRET_KEY"),
    ("wp-config.php", "define('DB_PASSWORD', 'VALUE');\n", "DB_PASSWORD"),
    (".vault_pass", "VALUE\n", "_vault_pass"),
]


def register_and_call(path, data, function, inputs):
    redaction.register_file_secrets(path, data)
    return [function(item) for item in inputs]


def call_with_file_secrets(path, content, function, *inputs):
    """Return `function` of each of `inputs`, from a child process that has registered the secrets in `content`."""
    data = content.encode() if isinstance(content, str) else content
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(register_and_call, path, data, function, inputs).result()


def redact_by_character(text):
    stream = redaction.StreamRedactor()
    return "".join(map(stream.redact_chunk, text)) + stream.flush_buffer()


@pytest.mark.parametrize("value", [RANDOM_SECRET, "hunter2", "correcthorse", "correct_horse_battery"])
@pytest.mark.parametrize(("path", "template", "label"), FORMATS)
def test_register_file_each_format_redacts_only_the_value(path, template, label, value):
    content = template.replace("VALUE", value)
    expected = template.replace("VALUE", f"[REDACTED:{label}]")
    assert call_with_file_secrets(path, content, redaction.redact_text, content, expected) == [expected, expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_register_file_each_encoding_reports_labels_of_a_copy(encoding, newline):
    data = f"DB_PASSWORD=hunter2{newline}STRIPE_KEY={RANDOM_SECRET}{newline}".encode(encoding)
    assert call_with_file_secrets(".env", data, redaction.find_labels, data) == [{"DB_PASSWORD", "STRIPE_KEY"}]


@pytest.mark.parametrize(
    ("path", "content", "text"),
    [
        ("config/master.key", RANDOM_SECRET, RANDOM_SECRET),
        (".env", f'SIGNING_KEY="first line\r\n{RANDOM_SECRET}\r\n"\r\n', RANDOM_SECRET),
        (".env", f'SIGNING_KEY="first line\\n{RANDOM_SECRET}"\n', RANDOM_SECRET),
        (".env", 'DB_PASSWORD="a\\"b#c 9\\$z"\n', 'a"b#c 9$z'),
        (".env", "DB_PASSWORD=(x9#Lq$2!vv\n", "(x9#Lq$2!vv"),
        (".env", "DB_PASSWORD=correct horse battery\n", "correct horse battery"),
        (".env", f"DATABASE_URL=postgres://app:{RANDOM_SECRET}@db.invalid/app\n", RANDOM_SECRET),
        (".env", "DB_PASSWORD=Tr0ub4dor-x\n", "Tr0ub4dor-x"),
        (".env", f'DB_PASSWORD="unterminated\nAPI_TOKEN="{RANDOM_SECRET}"\n', RANDOM_SECRET),
        (".env", f"""CREDENTIALS='{{"user": "me", "password": "{RANDOM_SECRET}"}}'\n""", RANDOM_SECRET),
        ("secrets.yaml", "password: 'it''s 4 me'\n", "it's 4 me"),
        ("app.properties", "db.password=abc\\:def\\\n    ghi9\n", "abc:defghi9"),
        ("secrets.json", '{"password": "p\\u00e4ss w0rt"}', "päss w0rt"),
        ("deploy.pem", PRIVATE_KEY, PRIVATE_KEY.splitlines()[2]),
    ],
)
def test_register_file_decoded_value_without_its_key_is_redacted(path, content, text):
    [redacted] = call_with_file_secrets(path, content, redaction.redact_text, f"<{text}>")
    assert redaction.PLACEHOLDER.fullmatch(redacted[1:-1])


@pytest.mark.parametrize(
    "template",
    [
        'os.environ["DB_PASSWORD"] = "VALUE"',
        "connect(password='VALUE')",
        "mysql --password VALUE -h db",
        "postgres://app:VALUE@localhost/app",
        "The password is VALUE.",
        "VALUE\n",
        json.dumps({"content": 'A=1\npwd_hint=2\npass = "VALUE"\n'}),
    ],
)
@pytest.mark.parametrize("function", [redaction.redact_text, redact_by_character])
def test_redact_plain_word_password_in_credential_context_is_hidden(template, function):
    redacted = call_with_file_secrets(".env", "DB_PASSWORD=dragon\n", function, template.replace("VALUE", "dragon"))
    assert redacted == [template.replace("VALUE", "[REDACTED:DB_PASSWORD]")]


def test_redact_plain_word_password_in_ordinary_code_is_unchanged():
    code = "import dragon\nsort_key = dragon\npassword = dragon.ask()\npassword = dragonfly\n# slay the dragon\n"
    assert call_with_file_secrets(".env", "DB_PASSWORD=dragon\n", redaction.redact_text, code) == [code]


def test_redact_data_plain_word_password_is_hidden_only_under_credential_key():
    data = {"branch": "dragon", "password": "dragon"}
    redacted = call_with_file_secrets(".env", "DB_PASSWORD=dragon\n", redaction.redact_data, data)
    assert redacted == [{"branch": "dragon", "password": "[REDACTED:DB_PASSWORD]"}]


@pytest.mark.parametrize(
    "content",
    [
        "DB_PASSWORD=\nPORT=8080-8090",
        'DB_PASSWORD=""',
        "DB_PASSWORD= # ask the team",
        "DB_PASSWORD=changeme",
        "DB_PASSWORD=postgres",
        "DB_PASSWORD=${POSTGRES_PASSWORD}",
        "DB_PASSWORD=$POSTGRES_PASSWORD",
        'export API_TOKEN="$(pass show api)"',
        "API_KEY=<your key>",
        "API_KEY=your-api-key-here",
        "DB_USER=shop_app\nDB_PASSWORD=shop_app",
        "PARTITION_KEY=customer_id\nTOKEN_HEADER=X-Auth-Token\nPASSWORD_MIN_LENGTH=12\nUSE_PASSWORD=true",
        "PRIVATE_KEY=./certs/server.pem",
        "DATABASE_DSN=postgres://app:devpass@localhost:5432/app",
    ],
)
def test_register_file_placeholder_or_default_is_not_secret(content):
    assert call_with_file_secrets(".env", content, redaction.redact_text, content) == [content]
    assert not redaction.is_secret_file(".env", content.encode())


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (".env", "DB_PASSWORD=hunter2\n", True),
        ("deploy/prod.env", "DB_PASSWORD=correct_horse_battery\n", True),
        ("config/master.key", RANDOM_SECRET, True),
        ("notes.md", f"Use {TOKEN}\n", True),
        ("app.toml", f'password = "{RANDOM_SECRET}"\n', True),
        ("login.py", 'password = request.form["password"]\n', False),
        ("secrets.py", 'password = request.form["password"]\n', False),
        ("test_login.py", 'password = "hunter2"\n', False),
        ("bin/login", 'password = request.form["password"]\n', False),
        ("de.json", '{"password": "Passwort eingeben"}', False),
        ("ci.yml", "token: ${{ secrets.GITHUB_TOKEN }}\n", False),
        ("slides.key", "PK\3\4\0\0password=hunter2", False),
    ],
)
def test_is_secret_file_by_file_type_returns_expected(path, content, expected):
    assert redaction.is_secret_file(path, content.encode()) is expected


@pytest.mark.parametrize("path", ["settings.py", "bin/login", "README"])
def test_register_file_source_code_is_not_secret(path):
    code = 'password = request.form["password"]\ntoken = input("token: ")\nlogin(token)\nprint("done")\n'
    assert call_with_file_secrets(path, code, redaction.redact_text, code) == [code]


def test_is_secret_file_allowed_label_returns_false():
    with redaction.open_scope():
        redaction.allow_labels(["DB_PASSWORD"])
        assert not redaction.is_secret_file(".env", b"DB_PASSWORD=hunter2\n")
