"""Starts ministack, on its own interpreter, with one gap in its IAM filled.

It authorises an SES send on the resource `*` with no condition keys, so it would deny any role that is narrowed to its
senders. AWS asks about the identity and the configuration set, and gives `ses:FromAddress`; so does this.
"""

import json
from email.utils import parseaddr

from ministack import app
from ministack.core.responses import get_account_id

_enforce_as_shipped = app._enforce_ses_v2


def _enforce(method: str, path: str, headers: dict, body: bytes, query: dict, request_id: str) -> object:
    if (method, path) != ("POST", "/v2/email/outbound-emails"):
        return _enforce_as_shipped(method, path, headers, body, query, request_id)
    request = json.loads(body)
    sender = parseaddr(request.get("FromEmailAddress", ""))[1]
    resources = [f"identity/{sender.rpartition('@')[2]}"]
    if name := request.get("ConfigurationSetName"):
        resources.append(f"configuration-set/{name}")
    for resource in resources:
        arn = f"arn:aws:ses:{app.extract_region(headers, query)}:{get_account_id()}:{resource}"
        about = {"resource_arn": arn, "named_resource": arn, "service_context": {"ses:fromaddress": sender}}
        if denial := app._enforce_data_plane("sesv2", "ses:SendEmail", headers, query, request_id, **about):
            return denial
    return None


if __name__ == "__main__":
    app._enforce_ses_v2 = _enforce
    app.main()
