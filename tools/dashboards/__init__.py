"""The Grafana dashboards, built with Grafana's Foundation SDK."""

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards import fleet, jobs


def render() -> dict[str, str]:
    """Each dashboard's JSON, by file name."""
    encoder = JSONEncoder(sort_keys=True, indent=2)
    dashboards = [each().build() for each in (fleet.fleet, jobs.encode_job, jobs.train_job)]
    for dashboard in dashboards:
        for number, panel in enumerate(dashboard.panels or [], start=1):
            panel.id_val = number  # Links to a panel name it by this number.
    return {f"{each.uid}.json": encoder.encode(each) + "\n" for each in dashboards}
