//! Lays the Compare view out, and draws its functions and its flame.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::panes::{self, Page, change, tone};
use super::{changes, cursor, tree, zoom};
use crate::formats::diff::{STRONG, new_or_gone};
use crate::query::{CallTree, Comparison, NodeId};
use crate::tui::canvas::{Canvas, Labels, List};
use crate::tui::state::State;
use crate::tui::theme::{Fill, Tone};
use crate::tui::views::flame;
use crate::tui::widgets::flame::Flame;
use crate::tui::widgets::table::{Column, SortOrder, Table};
use crate::tui::widgets::{chart, names};

const CHANGES: [Column; 7] = [
    Column::number("A", 4, 2),
    Column::number("B", 4, 2),
    Column::number("SELF ", 6, 0),
    Column::number("TOTAL ", 7, 0),
    Column::graphic("", 12, 20, 3),
    Column::text("FUNCTION", 12, 400, 0),
    Column::text("MODULE", 12, 16, 4),
];
pub const OWN: usize = 2;
pub const TOTAL: usize = 3;
const SIDE: u16 = 37;
/// From this width and height on, the metrics, pools and histogram get a row of their own.
const LARGE: (u16, u16) = (120, 36);

fn functions(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison) {
    let changes = changes(state);
    let by_total = state.compare.by_total;
    let inside =
        canvas.pane(area, Labels { title: "Changes", subject: &comparison.subject(), ..Labels::default() });
    let sorted = |row: usize| if by_total { &changes[row].total } else { &changes[row].own };
    let largest =
        (0..changes.len().min(2)).map(|row| comparison.points(sorted(row)).abs()).fold(STRONG, f64::max);
    let mut columns = CHANGES;
    if !comparison.shows_percentages() {
        for column in &mut columns[..=TOTAL] {
            *column = column.with_width(column.min_width + 3);
        }
    }
    let table = Table {
        cursor: cursor(state, &changes),
        sorted: Some(SortOrder::descending(if by_total { TOTAL } else { OWN })),
        ..Table::new(List::Changes, &columns, changes.len(), &state.drawn)
    };
    table.draw(canvas, inside, |canvas, row, column, width| {
        let it = changes[row];
        let difference = sorted(row);
        match column {
            0 => comparison.show(difference.a).into(),
            1 => comparison.show(difference.b).into(),
            OWN => change(canvas, comparison, &it.own).into(),
            TOTAL => change(canvas, comparison, &it.total).into(),
            4 => {
                let half = comparison.points(difference).abs() / largest / 2.0;
                let before = if difference.delta() < 0.0 { 0.5 - half } else { 0.5 };
                chart::bar(
                    canvas,
                    &[(before, " ", tone(difference)), (half, "█", tone(difference))],
                    width & !1,
                )
            }
            5 => {
                let remark = Some(new_or_gone(&it.total))
                    .filter(|remark| width >= remark.len() + 12)
                    .unwrap_or_default();
                let name = names::shorten(&it.function.name, width - remark.len());
                let is_found = state.data.matches().is_some_and(|search| search.finds(&it.function.name));
                vec![
                    if is_found { canvas.span(name, Tone::Found) } else { name.into() },
                    canvas.span(remark, Tone::Faint),
                ]
                .into()
            }
            _ => canvas.span(names::cut(&it.function.module, width), Tone::Faint).into(),
        }
    });
}

fn detail(
    canvas: &Canvas,
    comparison: &Comparison,
    tree: &CallTree,
    node: NodeId,
    width: usize,
) -> Line<'static> {
    let difference = comparison.frame(node);
    let side = |name, value| [canvas.span(name, Tone::Faint), comparison.show(value).bold()];
    let mut line = Line::from_iter([side("  A ", difference.a), side("  B ", difference.b)].concat());
    line.extend([
        "  ".into(),
        change(canvas, comparison, &difference),
        canvas.span(new_or_gone(&difference), Tone::Faint),
    ]);
    let name = tree.function(node).map_or("all", |function| &function.name);
    line.spans.insert(0, names::shorten(name, width.saturating_sub(line.width())).bold());
    line
}

fn graph(state: &State, canvas: &mut Canvas, area: Rect, comparison: &Comparison, tree: &CallTree) {
    let zoom = zoom(state, tree);
    let height = usize::from(area.height.saturating_sub(2));
    let is_selected =
        |node| state.compare.cursor.is_some() && tree.function(node) == state.compare.cursor.as_ref();
    let mut folds = flame::folds(state, tree, zoom);
    if state.compare.cursor.is_some() {
        for node in flame::widest(tree, is_selected).into_iter().take(1) {
            folds.reveal(node);
        }
    }
    let graph = Flame::new(tree, folds, zoom, area.width.saturating_sub(2));
    let cursor = graph
        .frames()
        .filter(|&node| is_selected(node))
        .max_by(|&a, &b| tree.nodes[a].total.total_cmp(&tree.nodes[b].total));
    let top = graph.top(height, cursor, state.drawn.frames().next().map_or(0, |first| first.depth));
    let hidden = flame::hidden(canvas, top, graph.depths().saturating_sub(top + height));
    let a = format!("A is {}", state.data.baseline().map(|baseline| baseline.name()).unwrap_or_default());
    let b = format!("B is {}", state.data.when().replace("last", "the last").replace("whole", "the whole"));
    let (title, subject) = if state.compare.is_flipped { (&a, &b) } else { (&b, &a) };
    let legend = [
        (Fill::Change(1.0), "grew"),
        (Fill::Change(-1.0), "shrank"),
        (Fill::Change(0.0), "within the noise"),
    ];
    let labels = Labels {
        title,
        subject,
        top_right: canvas.span(format!("{}'s widths", &title[..1]), Tone::Faint).into(),
        bottom: match cursor.or(Some(zoom).filter(|&zoom| zoom != CallTree::ROOT)) {
            Some(node) => detail(
                canvas,
                comparison,
                tree,
                node,
                usize::from(area.width).saturating_sub(hidden.width() + 7),
            ),
            None => flame::legend(canvas, legend),
        },
        bottom_right: hidden,
    };
    let inside = canvas.pane(area, labels);
    if comparison.functions.is_empty() {
        return canvas.explain(inside, &["One of the two has no samples."]);
    }
    graph.draw(canvas, inside, top, cursor, |node| {
        let difference = comparison.frame(node);
        let name = tree.function(node).map_or("", |function| &function.name);
        let strength =
            (0.35 + 0.65 * comparison.points(&difference).abs() / STRONG).copysign(difference.delta());
        if state.data.matches().is_some_and(|search| search.finds(name)) {
            Fill::Found
        } else {
            Fill::Change(if difference.is_significant { strength } else { 0.0 })
        }
    });
}

pub fn draw(state: &State, canvas: &mut Canvas, area: Rect) {
    let Some((comparison, tree)) = state.data.comparison().zip(tree(state)) else {
        let inside = canvas.pane(area, Labels { title: "Compare", ..Labels::default() });
        let ways = [
            "Press s to save a snapshot. Later, c shows what has changed since.",
            "Or select a time with [ and ], and press c.",
        ];
        return canvas.explain(inside, &ways);
    };
    let pages = panes::pages(comparison);
    let page = pages.get(state.compare.page).copied().unwrap_or(Page::Metrics);
    let lower = if area.width >= LARGE.0 && area.height >= LARGE.1 {
        let [upper, middle, lower] =
            Layout::vertical([Constraint::Length(12), Constraint::Fill(2), Constraint::Fill(3)]).areas(area);
        let latency = if let Page::Latency(_) | Page::Waits = page { page } else { Page::Latency(0) };
        let shown = Vec::from_iter(
            [Page::Metrics, Page::Pools, latency].into_iter().filter(|page| pages.contains(page)),
        );
        for (&page, &area) in
            shown.iter().zip(Layout::horizontal(vec![Constraint::Fill(1); shown.len()]).split(upper).iter())
        {
            panes::draw(
                state,
                canvas,
                area,
                comparison,
                page,
                page == latency && comparison.latencies.len() + usize::from(!comparison.waits.is_empty()) > 1,
            );
        }
        functions(state, canvas, middle, comparison);
        lower
    } else {
        let [upper, lower] =
            Layout::vertical([Constraint::Length(area.height / 2), Constraint::Fill(1)]).areas(area);
        let [left, right] =
            Layout::horizontal([Constraint::Length(SIDE.max(area.width / 3)), Constraint::Fill(1)])
                .areas(upper);
        panes::draw(state, canvas, left, comparison, page, pages.len() > 1);
        functions(state, canvas, right, comparison);
        lower
    };
    graph(state, canvas, lower, comparison, tree);
}
