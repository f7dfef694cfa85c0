"""What `eachturn sync` writes for an app with a database, and what `eachturn check` says of it. No server is needed."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from adopting import eachturn, edit

TEMPLATE, APP, REQUIREMENTS = Path("template.yaml"), Path("src/shop/__init__.py"), Path("src/requirements.txt")
ARN = "arn:${AWS::Partition}:%s:${AWS::Region}:${AWS::AccountId}:%s"
SERVER = """
  Db:
    Type: AWS::RDS::DBInstance
    DeletionPolicy: Snapshot
    UpdateReplacePolicy: Snapshot
    Properties:
      Engine: postgres
      DBInstanceClass: db.t4g.micro
      AllocatedStorage: "20"
      MasterUsername: shop
      ManageMasterUserPassword: true
      PubliclyAccessible: false
"""
VPC = "      VpcConfig: {SecurityGroupIds: [sg-0123abcd], SubnetIds: [subnet-0123abcd]}\n"


@pytest.fixture(autouse=True)
def _new_app(tmp_path, monkeypatch):
    eachturn("init", str(tmp_path / "shop"))
    monkeypatch.chdir(tmp_path / "shop")


def declare(**databases):
    listed = ", ".join(f"{name!r}: Postgres({arguments})" for name, arguments in databases.items())
    APP.write_text(
        f"from eachturn import *\napp = App(databases={{{listed}}}, "
        "tables={'invoices': Table('invoices', database='main')})\n"
    )


def add_server():
    edit(TEMPLATE, "\nResources:\n", f"\nResources:{SERVER}")
    variables = "DB_HOST: !GetAtt Db.Endpoint.Address\n          DB_SECRET: !GetAtt Db.MasterUserSecret.SecretArn"
    edit(TEMPLATE, "        Variables:\n", f"        Variables:\n          {variables}\n")
    Path("src/shop/rds.pem").write_text("-----BEGIN CERTIFICATE-----\n")


def join_vpc():
    edit(TEMPLATE, "      RecursiveLoop:", f"{VPC}      RecursiveLoop:")


def problems():
    return json.loads(eachturn("check", "--json").stdout)["problems"]


def synced():
    """Syncs, and returns the resources that the app's own policy grants, by action."""
    result = eachturn("sync")
    assert result.exit_code == 0, result.output
    role = yaml.safe_load(Path("template.eachturn/resources.yaml").read_text())["JobsRole"]
    policies = [one["PolicyDocument"] for one in role["Properties"]["Policies"] if one["PolicyName"] == "app"]
    return {action: one["Resource"] for policy in policies for one in policy["Statement"] for action in one["Action"]}


def test_a_database_gets_its_secret_its_settings_and_its_drivers_and_nothing_of_dynamodb():
    assert "psycopg" not in REQUIREMENTS.read_text()
    declare(
        main="secret_id='rds!db-1234', host=Env('DB_HOST'), database='shop'",
        other="secret_id=Env('OTHER_SECRET_ARN')",
        third="secret_id=Env('THIRD_SECRET')",
    )
    assert "src/requirements.txt lacks psycopg, sqlalchemy, which the function needs. Run: eachturn sync" in problems()

    assert synced() == {
        "secretsmanager:GetSecretValue": [
            {"Fn::Sub": ARN % ("secretsmanager", "secret:rds!db-1234-??????")},
            {"Ref": "OtherSecretArn"},
            {"Fn::Sub": ARN % ("secretsmanager", "secret:${ThirdSecret}-??????")},
        ]
    }
    assert REQUIREMENTS.read_text().count("# What eachturn needs.") == 1
    variables = yaml.safe_load(Path("template.eachturn/environment.yaml").read_text())
    assert (variables["DB_HOST"], variables["EACHTURN_DATABASES"]) == ({"Ref": "DbHost"}, "main,other,third")
    assert f"psycopg[binary]=={version('psycopg')}\nsqlalchemy=={version('sqlalchemy')}\n" in REQUIREMENTS.read_text()
    given = "OtherSecretArn=arn:aws:secretsmanager:us-east-1:123456789012:secret:a-AbCdEf", "ThirdSecret=rds!db-5"
    assert eachturn("check", *(f"--parameter={one}" for one in given)).exit_code == 0


def test_the_templates_own_server_is_granted_by_its_ids_and_needs_the_function_in_its_vpc():
    add_server()
    declare(
        main="secret_id=Env('DB_SECRET'), host=Env('DB_HOST'), ca_file='rds.pem'",
        iam="iam=True, host=Env('DB_HOST'), user='jobs', database='shop', ca_file='/var/task/shop/rds.pem'",
        far="iam=True, host='db.example.com', user=Env('DB_USER'), database='shop'",
    )
    assert synced() == {
        "secretsmanager:GetSecretValue": [{"Fn::GetAtt": ["Db", "MasterUserSecret.SecretArn"]}],
        "rds-db:connect": [
            {"Fn::Sub": ARN % ("rds-db", "dbuser:${Db.DbiResourceId}/jobs")},
            {"Fn::Sub": ARN % ("rds-db", "dbuser:*/${DbUser}")},
        ],
    }
    assert ["only from inside its VPC" in one for one in problems()] == [True, True]
    join_vpc()
    synced()
    assert problems() == []
    linter = Path(sys.executable).with_name("cfn-lint")
    linted = subprocess.run([linter], input=eachturn("sync", "--print").stdout, capture_output=True, text=True)
    assert (linted.returncode, linted.stdout) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("url='postgresql://shop:hunter2@db.example.com/shop'", "has a password in its url"),
        ("url=Env('DB_URL', default='postgresql://db.example.com/shop?password=hunter2')", "has a password in its url"),
        ("url='mysql://shop:hunter2@db.example.com/shop'", "has a url that cannot be read"),
        ("secret_id='db', ca_file='roots.pem'", "no PEM certificate at src/shop/roots.pem"),
        ("secret_id='db', host='shop.c1.us-east-1.rds.amazonaws.com'", "is on RDS, whose roots are not public"),
        ("secret_id='db', host='shop.proxy-c1.us-east-1.rds.amazonaws.com'", "only from inside its VPC"),
        ("url='postgresql://10.0.0.7/shop'", "only from inside its VPC"),
        ("url='postgresql://shop:hunter2@localhost/shop'", None),
        ("secret_id='db', host=Env('DB_HOST'), ca_file=Env('DB_ROOTS')", None),
        ("secret_id='db', ca_file='/opt/roots.pem'", None),
    ],
)
def test_check_says_what_it_can_know_of_a_database(arguments, said):
    declare(main=arguments)
    synced()
    found = problems()
    assert [said in one for one in found] == [True] * bool(said), found
    assert "hunter2" not in str(found)


def test_check_names_a_table_whose_database_is_not_declared():
    declare(shop="secret_id='db'")
    assert "The app has no database 'main'. Use one of shop" in problems()[0]


def test_check_refuses_a_psycopg_that_would_find_no_libpq_on_lambda():
    declare(main="secret_id='db'")
    synced()
    edit(REQUIREMENTS, "psycopg[binary]", "psycopg")
    assert problems() == ["src/requirements.txt has psycopg, and Lambda needs psycopg[binary]. Change that line."]


def test_sync_writes_nothing_without_the_extra_and_an_app_with_no_database_does_not_need_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert problems() == []
    declare(main="secret_id='db'")
    result = eachturn("sync")
    assert (result.exit_code, "eachturn[postgres]" in result.output) == (1, True)
    assert "psycopg" not in REQUIREMENTS.read_text()
