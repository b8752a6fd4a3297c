//! A flame graph for a browser, drawn by inferno.

use std::io::{self, Write};

use inferno::flamegraph::{Options, from_lines};

use super::folded;
use crate::analysis::Scope;

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let meta = &scope.recording.meta;
    let mut options = Options::default();
    options.title = format!("{}: {}", meta.name, scope.measure());
    options.subtitle = Some(format!("{:.1} s on {}", scope.length().seconds(), meta.machine.host));
    options.count_name = if scope.is_time() { "µs".into() } else { scope.measure() };
    options.deterministic = true;
    // inferno would read a name that ends in a number as the first count of a differential line.
    let guard = |line: String| match line.rsplit_once(' ') {
        Some((stack, weight)) if stack.rsplit(' ').next().is_some_and(|word| word.parse::<f64>().is_ok()) => {
            format!("{stack}\u{200b} {weight}")
        }
        _ => line,
    };
    let lines: Vec<String> = folded::lines(scope).into_iter().map(guard).collect();
    from_lines(&mut options, lines.iter().map(String::as_str), out)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn names_stay_text() {
        let mut recording = Fixture::of(&[("main;<script>alert(1)</script>", 3), ("main;stage 2", 1)]);
        std::sync::Arc::make_mut(&mut recording.meta).name = "<b>&".into();
        let mut svg = Vec::new();
        write(&Scope::whole(&recording), &mut svg).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        assert!(
            svg.contains("&lt;script&gt;alert(1)&lt;/script&gt; (3,000 µs, 75.00%)")
                && svg.contains("&lt;b&gt;&amp;")
        );
        assert!(svg.contains("stage 2") && !svg.contains("<script>alert"));
    }
}
