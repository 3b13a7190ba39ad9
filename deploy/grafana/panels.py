"""The kinds of panel that the dashboards use, so that all of a kind look alike."""

from dataclasses import dataclass
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import (
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
    ValueMap,
    ValueMappingResult,
)

SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | bargauge.Panel | timeseries.Panel | table.Panel
_Panel = TypeVar("_Panel", stat.Panel, bargauge.Panel, timeseries.Panel)
Colors = dict[float, str]
"""The colour from each value upwards. Below them all it is green."""
Words = dict[int, tuple[str, str]]
"""The word for each value, and its colour."""


@dataclass(frozen=True)
class Query:
    expr: str
    legend: str
    limit: bool = False
    """A limit is drawn as a dashed line, outside any stack."""
    color: str | None = None


def figure(title: str, description: str, unit: str, expr: str, colors: Colors | None = None) -> stat.Panel:
    """One number, as it is at the end of the time range."""
    return (
        _describe(stat.Panel(), title, description, unit, [Query(expr, title)], instant=True)
        .span(4)
        .height(4)
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_mode(style.BigValueColorMode.VALUE if colors else style.BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .thresholds(thresholds(colors or {}))
    )


def state(title: str, description: str, expr: str, words: Words) -> stat.Panel:
    """A number that is shown as a word."""
    return (
        figure(title, description, units.NoUnit, expr)
        .color_mode(style.BigValueColorMode.BACKGROUND)
        .mappings([mapping(words)])
    )


def bars(title: str, description: str, query: Query, colors: Colors, *, span: int = 8) -> bargauge.Panel:
    """A ranking of fractions, as they are at the end of the time range."""
    name = query.legend.replace("{{", "${__field.labels.").replace("}}", "}")  # or a lone bar has none
    return (
        _describe(bargauge.Panel(), title, description, units.PercentUnit, [query], instant=True)
        .span(span)
        .height(8)
        .min(0)
        .max(1.1)
        .display_name(name)
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
        .thresholds(thresholds(colors))
    )


def graph(
    title: str,
    description: str,
    unit: str,
    *queries: Query,
    span: int = 8,
    stacked: bool = False,
    line_at: float | None = None,
) -> timeseries.Panel:
    panel = (
        _describe(timeseries.Panel(), title, description, unit, list(queries), instant=False)
        .span(span)
        .height(8)
        .min(0)
        .line_width(1)
        .fill_opacity(40 if stacked else 0)
        .show_points(style.VisibilityMode.NEVER)
        .stacking(_stacking(stacked))
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(style.LegendDisplayMode.LIST)
            .placement(style.LegendPlacement.BOTTOM)
        )
        .tooltip(
            common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)
        )
    )
    if line_at is not None:
        panel.thresholds(thresholds({line_at: "orange"})).axis_soft_max(1.1 * line_at)
        panel.thresholds_style(
            common.GraphThresholdsStyleConfig().mode(style.GraphThresholdsStyleMode.DASHED)
        )
    for number, query in enumerate(queries):
        if properties := _look(query):
            panel.override_by_query(ref_id(number), properties)
    return panel


def target(number: int, expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(ref_id(number)).expr(expr)


def ref_id(number: int) -> str:
    return chr(ord("A") + number)


def thresholds(colors: Colors) -> dashboard.ThresholdsConfig:
    steps = [Threshold(None, "green"), *(Threshold(value, color) for value, color in colors.items())]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)


def mapping(words: Words) -> ValueMap:
    return ValueMap(
        {str(value): ValueMappingResult(text=text, color=color) for value, (text, color) in words.items()}
    )


def _describe(
    panel: _Panel, title: str, description: str, unit: str, queries: list[Query], *, instant: bool
) -> _Panel:
    for number, query in enumerate(queries):
        asked = target(number, query.expr).legend_format(query.legend)
        panel.with_target(asked.instant() if instant else asked.range())
    return panel.title(title).description(description).unit(unit).datasource(SOURCE)


def _look(query: Query) -> list[DynamicConfigValue]:
    properties: dict[str, object] = {}
    if query.limit:
        properties["custom.lineStyle"] = common.LineStyle().fill("dash").dash([10, 10]).build()
        properties["custom.fillOpacity"] = 0
        properties["custom.stacking"] = _stacking(False).build()
    if query.color:
        fixed = dashboard.FieldColor().mode(FieldColorModeId.FIXED).fixed_color(query.color)
        properties["color"] = fixed.build()
    return [DynamicConfigValue(name, value) for name, value in properties.items()]


def _stacking(stacked: bool) -> common.StackingConfig:
    return common.StackingConfig().mode(style.StackingMode.NORMAL if stacked else style.StackingMode.NONE)
