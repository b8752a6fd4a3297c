//! Draws the machine view.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::MachineView;
use super::rows::{Field, Row};
use crate::model::{Format, Text};
use crate::process::machine::MachineFigures;
use crate::query::share;
use crate::tui::canvas::{Canvas, Labels, List, row};
use crate::tui::theme::Tone;
use crate::tui::widgets::table::{SortOrder, Table};
use crate::tui::widgets::{chart, footer, names};

const METERS: u16 = 3;
/// Below this much CPU time, in percent of one core, the clock ticks of /proc/stat are too coarse to compare with.
const LEAST_TO_COMPARE: f64 = 20.0;

/// A size in at most four characters, as in `1.5G`.
fn short_size(bytes: f64) -> String {
    let mut value = bytes;
    for unit in ["", "K", "M", "G", "T"] {
        match value {
            ..9.95 if !unit.is_empty() => return format!("{value:.1}{unit}"),
            ..999.5 => return format!("{value:.0}{unit}"),
            _ => value /= 1024.0,
        }
    }
    format!("{value:.0}P")
}

/// A figure after its label. It is in the tone of a warning from `high` percent on.
fn percentage(canvas: &Canvas, label: &str, percent: Option<f64>, high: f64) -> [Span<'static>; 2] {
    let value = match percent {
        Some(percent) if percent >= high => canvas.span(Format::Percent.show(percent), Tone::Warning).bold(),
        Some(percent) => Format::Percent.show(percent).into(),
        None => canvas.span("n/a", Tone::Faint),
    };
    [canvas.span(format!("  {label} "), Tone::Faint), value]
}

fn amount(canvas: &Canvas, label: &str, value: String) -> [Span<'static>; 2] {
    [canvas.span(format!("  {label} "), Tone::Faint), value.into()]
}

/// One resource: its bar, how full it is, its figures, and how long threads have waited for it.
struct Meter {
    name: &'static str,
    /// The parts of the bar, in percent.
    parts: Vec<(f64, &'static str, Tone)>,
    used: Option<f64>,
    details: Vec<Span<'static>>,
}

fn meters(canvas: &Canvas, figures: &MachineFigures) -> [Meter; METERS as usize] {
    let pressure = |resource: usize, high| match figures.pressure[resource] {
        Some(percent) => percentage(canvas, "pressure", Some(percent), high).to_vec(),
        None => Vec::new(),
    };
    let cpu = figures.cpu;
    let shares = cpu.unwrap_or_default();
    let cpu_details = [
        &percentage(canvas, "system", cpu.map(|cpu| cpu.system), f64::MAX)[..],
        &percentage(canvas, "steal", cpu.map(|cpu| cpu.steal), 5.0),
        &pressure(0, 20.0),
        &percentage(canvas, "iowait", cpu.map(|cpu| cpu.iowait), 20.0),
    ];
    let memory_used = figures.memory.map(|memory| share(memory.used as f64, memory.total as f64));
    let memory = figures.memory.map(|memory| {
        let [used, total, swapped] =
            [memory.used, memory.total, memory.swapped].map(|bytes| short_size(bytes as f64));
        [amount(canvas, "used", format!("{used} of {total}")), amount(canvas, "swap", swapped)].concat()
    });
    let disk_busy = figures.disk.map(|disk| disk.busy);
    let disk = figures.disk.map(|disk| {
        let [reads, writes] = [disk.reads, disk.writes].map(|rate| format!("{}/s", short_size(rate)));
        [amount(canvas, "read", reads), amount(canvas, "write", writes)].concat()
    });
    [
        Meter {
            name: "CPU",
            parts: vec![
                (shares.user, "█", Tone::Good),
                (shares.system, "▓", Tone::Kernel),
                (shares.steal, "▒", Tone::Bad),
            ],
            used: cpu.map(|cpu| cpu.busy()),
            details: cpu_details.concat(),
        },
        Meter {
            name: "memory",
            parts: vec![(memory_used.unwrap_or(0.0), "█", Tone::Accent)],
            used: memory_used,
            details: [memory.unwrap_or_default(), pressure(1, 5.0)].concat(),
        },
        Meter {
            name: "disk",
            parts: vec![(disk_busy.unwrap_or(0.0), "█", Tone::Warning)],
            used: disk_busy,
            details: [disk.unwrap_or_default(), pressure(2, 20.0)].concat(),
        },
    ]
}

fn draw_meter(canvas: &mut Canvas, area: Rect, meter: Meter) {
    let width = usize::from(area.width).saturating_sub(64).clamp(8, 60);
    let mut parts = Vec::from_iter(
        meter.parts.into_iter().map(|(percent, symbol, tone)| (percent / 100.0, symbol, tone)),
    );
    parts.push((1.0, "·", Tone::Border));
    let mut line = Line::from(canvas.span(format!(" {:7}", meter.name), Tone::Faint));
    line.extend(chart::bar(canvas, &parts, width));
    line.push_span(
        format!(" {:>5}", meter.used.map_or("-".into(), |used| Format::Percent.show(used))).bold(),
    );
    for detail in meter.details.chunks(2) {
        if line.width() + detail.iter().map(Span::width).sum::<usize>() <= usize::from(area.width) {
            line.extend(detail.iter().cloned());
        }
    }
    canvas.line(area, line);
}

fn cell(canvas: &Canvas, row: &Row, field: Field, width: usize) -> Line<'static> {
    let text = || names::cut(row.text(field).unwrap_or_default(), width);
    let number = |show: fn(f64) -> String, warning: f64| match row.number(field) {
        None => canvas.span("-", Tone::Faint),
        Some(value) if value < 0.05 => canvas.span(show(value), Tone::Faint),
        Some(value) if value >= warning => canvas.span(show(value), Tone::Warning),
        Some(value) => show(value).into(),
    };
    let percent = |value| Format::Share.show(value);
    let count = |value| format!("{value:.0}");
    match field {
        Field::Pid => canvas.span(row.number(field).map(count).unwrap_or_default(), Tone::Faint).into(),
        Field::Processes | Field::Threads => number(count, f64::MAX).into(),
        Field::Cpu => number(percent, f64::MAX).into(),
        Field::Queued | Field::DiskWait => number(percent, 10.0).into(),
        Field::Memory | Field::Reads | Field::Writes => number(short_size, f64::MAX).into(),
        Field::CpuBar => {
            chart::bar(canvas, &[(row.number(field).unwrap_or(0.0) / 100.0, "█", Tone::Good)], width)
        }
        Field::User => text().into(),
        Field::Name => text().bold().into(),
        Field::Cgroup => names::cut_start(&row.description.cgroup, width).bold().into(),
        Field::Container => canvas.span(text(), Tone::Accent).into(),
        Field::Command => canvas.span(text(), Tone::Faint).into(),
    }
}

impl MachineView {
    pub fn draw(&self, canvas: &mut Canvas) {
        let hints = [
            ("Enter", "profile"),
            ("*", "profile all"),
            ("←→", "sort"),
            ("Tab", if self.by_cgroup { "processes" } else { "cgroups" }),
            ("?", "help"),
            if self.filter.is_some() { ("Esc", "clear") } else { ("q", "quit") },
        ];
        let area = footer::draw(canvas, self.error.as_deref(), &hints);
        let heights = [Constraint::Length(1), Constraint::Length(METERS), Constraint::Fill(1)];
        let [top, middle, body] = Layout::vertical(heights).areas(area);
        self.draw_title(canvas, top);
        for (index, meter) in meters(canvas, &self.scan.figures).into_iter().enumerate() {
            draw_meter(canvas, row(middle, index), meter);
        }
        match self.help {
            Some(top) => super::help_page::draw(canvas, body, top),
            None => self.draw_table(canvas, body),
        }
    }

    fn draw_title(&self, canvas: &mut Canvas, area: Rect) {
        let figures = &self.scan.figures;
        let mut line = Line::from(vec![
            canvas.span(" stalltop ", Tone::Accent).bold(),
            format!(" {}", names::cut(&self.host, 24)).bold(),
        ]);
        line.extend(amount(canvas, "CPUs", figures.cpus.to_string()));
        line.extend(
            figures
                .load_average
                .into_iter()
                .flat_map(|load| amount(canvas, "load", Format::Ratio.show(load))),
        );
        match &self.filter {
            Some(filter) => {
                line.extend(["   filter: ".into(), Text::new(filter).to_string().bold(), " ".reversed()])
            }
            None => line.push_span(canvas.span("   type to filter", Tone::Faint)),
        }
        canvas.line(area, line);
    }

    /// Sets the sum of all rows beside the machine's CPU time. The rest is that of interrupts, of processes that this
    /// /proc does not show, and of children that nobody has waited for.
    fn sum_of_rows(&self) -> Option<String> {
        let busy = self.scan.figures.cpu?.busy() * self.scan.figures.cpus as f64;
        let listed: f64 = self.scan.processes.iter().filter_map(|process| process.consumption.cpu).sum();
        (busy >= LEAST_TO_COMPARE).then(|| format!("CPU: rows {listed:.0}%, machine {busy:.0}%"))
    }

    fn draw_table(&self, canvas: &mut Canvas, area: Rect) {
        let shown = self.shown();
        let cursor = self.cursor_in(&shown);
        let subject = match &self.filter {
            Some(_) => format!("{} of {}", shown.len(), self.all_rows().len()),
            None => shown.len().to_string(),
        };
        let selected = shown.get(cursor).map_or("", |row| &row.description.command);
        let labels = Labels {
            title: if self.by_cgroup { "Cgroups" } else { "Processes" },
            subject: &subject,
            top_right: canvas.span(self.sum_of_rows().unwrap_or_default(), Tone::Faint).into(),
            bottom: canvas
                .span(names::cut(selected, usize::from(area.width).saturating_sub(6)), Tone::Faint)
                .into(),
            ..Labels::default()
        };
        let inside = canvas.pane(area, labels);

        let fields = self.columns();
        let has_containers =
            self.scan.processes.iter().any(|process| process.description.container.is_some());
        let columns = Vec::from_iter(
            fields
                .iter()
                .map(|&(field, column)| column.shown_if(field != Field::Container || has_containers)),
        );
        let is_text = matches!(
            self.sort,
            Field::User | Field::Name | Field::Cgroup | Field::Container | Field::Command
        );
        let sorted = fields.iter().position(|column| column.0 == self.sort);
        let table = Table {
            cursor: Some(cursor),
            sorted: sorted.map(|column| SortOrder { column, is_ascending: is_text }),
            ..Table::new(List::Processes, &columns, shown.len(), &self.drawn)
        };
        table.draw(canvas, inside, |canvas, row, column, width| {
            cell(canvas, &shown[row], fields[column].0, width)
        });
        if shown.is_empty() {
            canvas.explain(inside, &["Nothing matches."]);
        }
    }
}
