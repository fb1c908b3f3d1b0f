"""`lakerun mirror` and `lakerun check`, their connections, and who may use a source."""

import pytest

from harness import cli, configs, readers, refused
from harness.database import Database
from harness.tokens import tokens
from testbed.pki import Authority
from testbed.postgres import Postgres

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'one'), (2, 'two')"


@pytest.fixture
def run(tmp_path):
    """Runs a command that may fail. Its output never has the password."""

    def command(*arguments, **env):
        done = cli(*arguments, cwd=tmp_path, env=env, check=False, timeout=90)
        assert Postgres.password not in done.stdout + done.stderr
        return done

    return command


@pytest.fixture
def check(run, tmp_path):
    """Returns whether `lakerun check` passes a source with this URL, and what it says."""

    def checked(url, **env):
        pipes = {"shop": {"source": "db", "mapping": "public.%,shop.%"}}
        config = {"sources": {"db": {"type": "postgres", "url": url}}, "pipes": pipes}
        (tmp_path / "lakerun.toml").write_text(configs.toml(config))
        done = run("check", "--config", "lakerun.toml", **env)
        return done.returncode == 0, done.stdout + done.stderr

    return checked


def assert_no_file_has_the_password(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != "lakerun.toml"]
    assert files
    assert [file for file in files if Postgres.password.encode() in file.read_bytes()] == []


@pytest.mark.in_turn("fmt")
def test_mirror_once_goes_on_where_it_stopped_until_it_is_forgotten(database, run, tmp_path, fmt):
    database.sql(TABLE, "CREATE TABLE tmp1 (id int); CREATE SCHEMA sales; CREATE TABLE sales.t AS SELECT 1 AS id")
    mirror = ["mirror", database.url, "--into", "shop"]
    once = [*mirror, "--once", "--format", fmt, "--schema=public", "--schema=sales", "--exclude=public.tmp%"]
    lake = tmp_path / "lakerun-data/warehouse/shop"

    assert (done := run(*once)).returncode == 0, done.stderr
    database.sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3, 'three')")
    assert (done := run(*once)).returncode == 0, done.stderr
    assert len(database.slots()) == 1
    assert (done := run(*mirror, "--forget")).returncode == 0, done.stderr

    assert sorted(folder.name for folder in lake.iterdir()) == ["sales_t", "t"]
    database.assert_equals("t", readers.read(fmt, lake / "t"))
    database.assert_equals("sales.t", readers.read(fmt, lake / "sales_t"))
    assert (database.slots(), database.sql("SELECT * FROM pg_publication")) == ([], [])
    assert_no_file_has_the_password(tmp_path)


@pytest.mark.long
def test_mirror_once_fails_for_a_halted_table_and_takes_its_column_as_text(database, run, tmp_path):
    database.sql("CREATE TABLE t (id int PRIMARY KEY, until date); INSERT INTO t VALUES (1, 'infinity')")
    once = ["mirror", database.url, "--into", "shop", "--once"]

    failed = run(*once)
    mended = run(*once, "--text-column", "public.t.until")

    assert (failed.returncode > 0, "infinity" in failed.stdout, mended.returncode) == (True, True, 0), mended.stderr
    assert readers.read_iceberg(tmp_path / "lakerun-data/warehouse/shop/t")["until"].to_pylist() == ["infinity"]


@pytest.mark.long
def test_a_mirror_that_is_given_another_database_leaves_its_tables_and_its_slot(postgres, database, run, tmp_path):
    database.sql(TABLE)
    assert run("mirror", database.url, "--into", "shop", "--once").returncode == 0

    moved = run("mirror", postgres.url(), "--into", "shop", "--once")

    assert len(database.slots()) == 1
    assert moved.returncode > 0 and "slot" in moved.stderr
    database.assert_equals("t", readers.read_iceberg(tmp_path / "lakerun-data/warehouse/shop/t"))


@pytest.mark.long
def test_check_names_what_stands_in_the_way_and_changes_nothing(postgres, database, check):
    database.sql(TABLE, "CREATE TABLE log (n int)")
    passes, said = check(database.url)
    assert passes and "2 tables" in said and "public.log" in said and "no key" in said, said

    database.sql("CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)")
    passes, said = check(database.url)
    assert not passes and "public.scratch" in said and "unlogged" in said, said

    role = f"{database.name}_user"
    database.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.password}'", role="postgres")
    passes, said = check(postgres.url(database.name, role))
    assert not passes and "grant CREATE" in said, said
    database.sql(f"GRANT CREATE ON DATABASE {database.name} TO {role}")
    passes, said = check(postgres.url(database.name, role))
    assert not passes and "REPLICATION" in said, said
    assert (database.slots(), database.sql("SELECT * FROM pg_publication")) == ([], [])


@pytest.mark.long
def test_a_database_without_logical_wal_is_refused(run):
    with Postgres() as plain:
        done = run("mirror", plain.url(), "--into", "shop")

    assert done.returncode > 0 and "wal_level is not logical" in done.stderr


@pytest.mark.long
def test_a_bad_url_is_explained_and_not_shown(database, check):
    for url, words in [
        (database.url.replace("postgres://", "mysql://"), "postgres://USER"),
        (f"{database.url}?sslmode=maybe", "sslmode is"),
        (f"{database.url}?sslmod=require", "sslmod"),
        (f"{database.url}?sslmode=require", "offers no TLS"),
        (database.url.replace("@", "x@"), "password authentication failed"),
        (f"{database.url}_absent", "does not exist"),
    ]:
        passes, said = check(url)
        assert not passes and words in said, said


@pytest.mark.long
def test_a_password_may_be_encoded_or_in_the_environment(postgres, database, check, run):
    role = f"{database.name}_user"
    # PostgreSQL normalizes a password before it hashes it, which turns the last letter into two.
    password, encoded = "p@:/?#% é\ufb01", "p%40%3A%2F%3F%23%25%20%C3%A9%EF%AC%81"
    database.sql(f"CREATE ROLE {role} LOGIN REPLICATION IN ROLE lakerun PASSWORD '{password}'", role="postgres")
    place = f"127.0.0.1:{postgres.port}/{database.name}"

    bare = f"postgres://{postgres.user}@{place}"

    done = run("mirror", bare, "--into=shop", "--once", PGPASSWORD=postgres.password)
    assert done.returncode == 0, done.stderr
    passes, said = check(f"postgres://{role}:{encoded}@{place}")
    assert passes, said
    # On a server the variable may be the ledger's.
    passes, said = check(bare, PGPASSWORD=postgres.password)
    assert not passes and "password" in said, said


@pytest.mark.long
def test_tls_is_verified_as_the_url_asks(check, run, tmp_path):
    authority, stranger = Authority(tmp_path), Authority(tmp_path)
    identity = authority.server()
    with Postgres(tls=(identity.certificate, identity.key), logical=True) as postgres:
        database = Database(postgres)
        database.sql(TABLE)
        other_name = database.url.replace("127.0.0.1", "localhost")
        expected = {
            database.url: True,
            f"{database.url}?sslmode=disable": False,
            f"{database.url}?sslmode=require": True,
            f"{database.url}?sslmode=require&sslrootcert={stranger.file}": False,
            f"{database.url}?sslmode=verify-full": False,
            f"{other_name}?sslmode=verify-ca&sslrootcert={authority.file}": True,
            f"{other_name}?sslmode=verify-full&sslrootcert={authority.file}": False,
        }
        assert {url: check(url)[0] for url in expected} == expected
        (tmp_path / "lakerun.toml").unlink()

        once = ["mirror", f"{database.url}?sslmode=verify-full&sslrootcert={authority.file}", "--into=shop", "--once"]
        assert run(*once).returncode == 0
        database.sql("UPDATE t SET v = 'new'")
        assert run(*once).returncode == 0
        database.assert_equals("t", readers.read_iceberg(tmp_path / "lakerun-data/warehouse/shop/t"))


@pytest.mark.long
def test_the_password_is_in_no_listing_log_or_ledger(database, new_mirror):
    database.sql(TABLE)
    mirror = new_mirror().start()
    mirror.sync()

    shown = [mirror.call("GetPipe"), mirror.server.client.call("ListPipes"), mirror.server.http("/metrics").body]
    shown += database.sql("SELECT * FROM pg_stat_activity")

    assert Postgres.password not in str(shown)
    assert_no_file_has_the_password(mirror.server.root)


@pytest.mark.long
def test_only_an_admin_of_everything_names_a_source_or_replaces_a_table(database, new_mirror, tmp_path):
    database.sql(TABLE)
    everything = ["read", "write", "commit", "admin"]
    principals = {
        "root": {grant: ["*", "pipe:*"] for grant in everything},
        "owner": {grant: ["shop.*", "pipe:shop"] for grant in everything},
        "reader": {"read": ["*", "pipe:*"]},
    }
    mirror = new_mirror(settings=tokens(tmp_path, principals))
    root, owner, reader = map(mirror.server.start().caller, principals)

    for source in ("db", "absent"):
        with refused("NOT_PERMITTED"):
            owner.call("CreatePipe", **mirror.definition | {"source": source})
    root.call("CreatePipe", **mirror.definition)
    root.call("SyncPipe", name="shop")

    for caller, action, body in [
        (reader, "SyncPipe", {}),
        (reader, "VerifyPipe", {}),
        (reader, "RecopyPipe", {}),
        (reader, "DeletePipe", {}),
        (owner, "RecopyPipe", {"tables": ["shop.t"]}),
        (owner, "UpdatePipe", mirror.definition | {"mapping": "hidden.%,shop.%"}),
    ]:
        with refused("NOT_PERMITTED"):
            caller.call(action, **body | {"name": "shop"})
    database.assert_equals("t", mirror.read("t"))


@pytest.mark.long
def test_a_mirror_takes_no_producer_and_no_option_that_would_change_its_rows(new_mirror):
    mirror = new_mirror().start()

    for options, words in [
        ({"source": "absent"}, "no source"),
        ({"mapping": "public.%,shop.% KeyColumns(id)"}, "KeyColumns"),
        ({"partial_records": True}, "partial_records"),
        ({"dead_letter_table": "shop.dead"}, "dead_letter_table"),
    ]:
        with refused("INVALID_REQUEST", words):
            mirror.server.client.call("CreatePipe", **mirror.definition | {"name": "other"} | options)
    with refused(["INVALID_REQUEST", "WRONG_STATE"], "source"):
        mirror.server.client.producer("shop")
