//! The two drawings: a parking lot's trend, and when its messages were parked.

use maud::{Markup, html};

use crate::ui::place::Place;
use crate::ui::timeline::Timeline;
use crate::words;
use crate::work::summary::Summary;

pub(super) fn trend(summary: &Summary) -> Markup {
    let mut heights = Vec::from_iter(summary.heights(18));
    if let [only] = heights[..] {
        heights.push(only);
    }
    let step = 90.0 / heights.len().saturating_sub(1).max(1) as f64;
    let point = |(index, height)| format!("{:.1},{}", index as f64 * step, 20 - height);
    let points = Vec::from_iter(heights.into_iter().enumerate().map(point)).join(" ");
    let change = summary.change();
    html! {
        span.rising[change > 0].quiet[change == 0] {
            svg width="90" height="22" aria-hidden="true" { polyline points=(points) {} }
            " " (words::change(change))
        }
    }
}

/// Each bar leads to its messages. The keyboard has the search's two times for that.
pub(super) fn timeline(timeline: &Timeline, place: &Place) -> Markup {
    let (bars, width) = (timeline.bars(), timeline.width);
    let most = bars.iter().map(|(_, count)| *count).max().unwrap_or(1);
    let scale = format!(
        "A bar is {}, and the tallest is {}.",
        words::span(width),
        words::messages(most)
    );
    html! {
        @if let Some(((first, _), (last, _))) = bars.first().zip(bars.last()) {
            figure {
                svg.bars viewBox={ "0 0 " (bars.len() * 10) " 100" } preserveAspectRatio="none"
                    role="img" aria-label={ "When they were parked. " (scale) } {
                    @for (index, (start, count)) in bars.iter().enumerate().filter(|(_, bar)| bar.1 > 0) {
                        @let height = (count * 100 / most).max(2);
                        @let within = place.with("since", time(*start)).with("until", time(start + width));
                        a href=(within.url("list")) tabindex="-1" {
                            title { (words::messages(*count)) " from " (time(*start)) }
                            rect x=(index * 10 + 1) y=(100 - height) width="8" height=(height) {}
                        }
                    }
                }
                figcaption.quiet { span { (time(*first)) } span { (scale) } span { (time(last + width)) } }
            }
        }
        @if timeline.undated > 0 {
            p.quiet { "No time is recorded for " (words::messages(timeline.undated)) "." }
        }
    }
}

fn time(second: u64) -> String {
    let time = i64::try_from(second)
        .ok()
        .and_then(|it| jiff::Timestamp::from_second(it).ok());
    time.unwrap_or(jiff::Timestamp::MAX).to_string()
}
