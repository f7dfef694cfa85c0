"""What real runs asked of each service, scaled to a million rows and priced. SES's events and the sweep stand apart."""

from math import ceil

from samtranslator.yaml_helper import yaml_parse

from benchmarks.arena import ROOT
from benchmarks.findings import Line, Target

# Dollars each, on demand in us-east-1.
_GB_SECOND = {"x86_64": 0.0000166667, "arm64": 0.0000133334}
_TABLES = {
    "DynamoDB write units": 0.625e-6,
    "DynamoDB write units, indexes": 0.625e-6,
    "DynamoDB write units, `find`": 0.625e-6,
    "DynamoDB read units": 0.125e-6,
}
_OTHERS = {
    "DynamoDB read units, the rows": 0.125e-6,
    "SQS requests": 0.40e-6,
    "Lambda invocations": 0.20e-6,
    "SES emails": 0.10e-3,
}
_EMAILS = "a million emails, 16 threads"
_SWEEPS_A_MONTH = 30 * 24 * 60


def cost(arena, size):
    function = yaml_parse((ROOT / "template.yaml").read_text())["Resources"]["JobsFunction"]["Properties"]
    # Lambda's default, for a template that names none.
    (architecture,) = function.get("Architectures", ["x86_64"])
    gigabytes = function["MemorySize"] / 1024
    plain = arena.measure("ours", "nothing", size.plain)
    mailing = arena.measure("ours", "mail", size.emails, concurrency=16, aftermath=True)
    events, sweeps = mailing["events"], mailing["sweeps"]
    columns = {
        "a million rows without effects": _used(plain, gigabytes, 1e6 / plain["done"]),
        _EMAILS: _used(mailing, gigabytes, 1e6 / mailing["done"]),
        "SES's million `Send` events": _used(events, gigabytes, 1e6 / len(events["turns"])),
        "the idle sweep, for 30 days": _used(sweeps, gigabytes, _SWEEPS_A_MONTH / len(sweeps["turns"])),
    }
    prices = _TABLES | _OTHERS | {"Lambda GB-seconds": _GB_SECOND[architecture]}
    title = f"Cost, on {architecture} with {function['MemorySize']:,} MB"

    def items(names):
        for item in names:
            cells = {name: f"{used[item]:,.0f} for ${used[item] * prices[item]:,.3f}" for name, used in columns.items()}
            yield Line(title, {"": item} | cells)

    def dollars(column, names):
        return sum(columns[column][item] * prices[item] for item in names)

    def total(label, names):
        return Line(title, {"": f"**{label}**"} | {name: f"**${dollars(name, names):,.2f}**" for name in columns})

    yield from items(_TABLES)
    yield total("eachturn's tables", _TABLES)
    yield from items(item for item in prices if item not in _TABLES)
    yield total("total", prices)
    yield Target("a million emails", "dollars for eachturn's tables", [dollars(_EMAILS, _TABLES)], high=3.75)


def _used(run, gigabytes, scale):
    units, seconds = run["billed"]["dynamodb"]["units"], sum(ceil(turn["wall"] * 1000) for turn in run["turns"]) / 1000
    used = {
        "DynamoDB write units": units.get("writes", 0),
        "DynamoDB write units, indexes": units.get("index writes", 0),
        "DynamoDB write units, `find`": units.get("references", 0),
        "DynamoDB read units": units.get("reads", 0),
        "DynamoDB read units, the rows": units.get("source reads", 0),
        # Lambda also receives and deletes each message.
        "SQS requests": 3 * sum(run["billed"]["sqs"]["requests"].values()),
        "Lambda invocations": len(run["turns"]),
        "Lambda GB-seconds": seconds * gigabytes,
        "SES emails": sum(run["billed"]["sesv2"]["requests"].values()),
    }
    return {item: amount * scale for item, amount in used.items()}
