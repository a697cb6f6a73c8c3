"""The kinds of panel and variable that the dashboards are made of."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATA_SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB_LABELS = "job_namespace, job_kind, job_name"


def page(uid: str, title: str, kind: str | None = None) -> dashboard.Dashboard:
    """An empty dashboard about one job of a kind or, without a kind, about any set of jobs."""
    of_kind = f'job_kind="{kind}"' if kind else 'job_kind!=""'
    namespaces = f"label_values(stoker_job_status{{{of_kind}}}, job_namespace)"
    jobs = f'label_values(stoker_job_status{{{of_kind}, job_namespace=~"$namespace"}}, job_name)'
    return (
        dashboard.Dashboard(f"Stoker / {title}")
        .uid(uid)
        .tags(["stoker"])
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("Stoker")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags(["stoker"])
            .keep_time(True)
        )
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("namespace", namespaces, several=not kind))
        .with_variable(_variable("job", jobs, several=not kind))
    )


def figure(title: str, description: str, query: str, unit: str = "short") -> stat.Panel:
    """One number, as it is now."""
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .with_target(_query(query).instant())
        .unit(unit)
        .no_value("-")
        .color_mode(options.BigValueColorMode.NONE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(4)
        .height(4)
    )


def words(title: str, description: str, query: str, text: str, counted: bool = False) -> stat.Panel:
    """The labels of each series as text, with its value if `counted`."""
    modes = options.BigValueTextMode
    return (
        figure(title, description, query)
        .targets([_query(query).instant().legend_format(text)])
        .text_mode(modes.VALUE_AND_NAME if counted else modes.NAME)
    )


def graph(
    title: str, description: str, queries: dict[str, str], unit: str = "short"
) -> timeseries.Panel:
    """Lines over time, from a query for each legend."""
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .targets(
            [
                _query(query, index).range().legend_format(legend)
                for index, (legend, query) in enumerate(queries.items())
            ]
        )
        .unit(unit)
        .legend(common.VizLegendOptions().show_legend(True))
        .show_points(options.VisibilityMode.NEVER)
        .span(8)
        .height(8)
    )


def stacked(
    title: str, description: str, queries: dict[str, str], unit: str = "short"
) -> timeseries.Panel:
    return (
        graph(title, description, queries, unit)
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(40)
        .min(0)
    )


def job_table(title: str, status: str, columns: dict[str, tuple[str, str]]) -> table.Panel:
    """A row for each job, linked to its dashboard: its status, then `columns` (query, unit)."""
    queries = [status, *(query for query, _ in columns.values())]
    labels = ["job_namespace", "job_kind", "job_name", "phase", "reason"]
    titles = ["Namespace", "Kind", "Job", "Phase", "Reason"]
    names = dict(zip(labels, titles, strict=True))
    names |= {f"Value #{ascii_uppercase[index]}": name for index, name in enumerate(columns, 1)}
    layout = {
        "excludeByName": {"Time": True, "Value #A": True},
        "indexByName": {name: index for index, name in enumerate(names)},
        "renameByName": names,
    }
    link = {
        "title": "Open this job",
        "url": "/d/stoker-${__data.fields.Kind}?var-datasource=${datasource}"
        "&var-namespace=${__data.fields.Namespace}&var-job=${__data.fields.Job}",
    }
    panel = (
        table.Panel()
        .title(title)
        .datasource(DATA_SOURCE)
        .targets(
            [
                _query(query, index).instant().format(PromQueryFormat.TABLE)
                for index, query in enumerate(queries)
            ]
        )
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=layout))
        .override_by_name("Job", [model.DynamicConfigValue(id_val="links", value=[link])])
        .span(24)
        .height(9)
    )
    for name, (_, unit) in columns.items():
        panel.override_by_name(name, [model.DynamicConfigValue(id_val="unit", value=unit)])
    return panel


def _query(expression: str, index: int = 0) -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(DATA_SOURCE).expr(expression)
    return query.ref_id(ascii_uppercase[index])


def _variable(name: str, query: str, several: bool) -> dashboard.QueryVariable:
    variable = (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(DATA_SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if several:
        everything = model.VariableOption(text="All", value="$__all")
        variable.multi(True).include_all(True).all_value(".+").current(everything)
    return variable
