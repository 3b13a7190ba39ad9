"""A table with a line for each job."""

from grafana_foundation_sdk.builders import common, dashboard, table
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig, DynamicConfigValue
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from health import STATES, Sign
from panels import SOURCE, mapping, ref_id, target, thresholds


def listing(
    title: str, description: str, link: dashboard.DashboardLink, state: Sign, *signs: Sign
) -> table.Panel:
    """The job, its state and a column for each sign, sorted by the first sign."""
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(state.unit)
        .span(24)
        .height(12)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options={"excludeByName": {"Time": True}}))
        .sort_by([common.TableSortByFieldState().display_name(signs[0].title).desc(True)])
        .override_by_name("job", _properties({"displayName": "Job", "links": [link.build()]}))
    )
    for number, sign in enumerate((state, *signs)):
        panel.with_target(target(number, sign.expr).instant().format(PromQueryFormat.TABLE))
        look: dict[str, object] = {
            "displayName": sign.title,
            "description": sign.description,
            "unit": sign.unit,
        }
        if sign is state:
            look |= {"mappings": [mapping(STATES)], "custom.cellOptions": {"type": "color-background"}}
        elif sign.colors:
            look |= {
                "thresholds": thresholds(sign.colors).build(),
                "custom.cellOptions": {"type": "color-text"},
            }
        panel.override_by_name(f"Value #{ref_id(number)}", _properties(look))
    return panel


def _properties(values: dict[str, object]) -> list[DynamicConfigValue]:
    return [DynamicConfigValue(name, value) for name, value in values.items()]
