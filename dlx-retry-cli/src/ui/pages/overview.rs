//! Every queue, the worst first.

use maud::html;

use super::notices::alert;
use super::progress::headline;
use super::{Page, chart, text};
use crate::ui::app::App;
use crate::ui::place::Place;
use crate::words;

const LIVE_SECONDS: u8 = 5;

/// It reloads itself only on request, since that takes the keyboard's focus away.
pub(in crate::ui) fn overview(app: &App, is_live: bool) -> Page {
    let (depths, jobs) = (app.depths(), app.jobs.all());
    let parked: Option<u64> = depths.summaries.iter().map(|it| it.parked).sum();
    let content = html! {
        header {
            div {
                h1 { "All queues" }
                p.quiet {
                    (parked.map_or("Not yet counted".into(), |it| words::messages(it) + " parked")) " at " (text(&app.broker_name))
                    @if app.is_read_only { " · read-only" }
                }
            }
            @if is_live { a.button href="./" { "Stop updating" } }
            @else { a.button href="?live" { "Keep updating" } }
        }
        @if let Some(fault) = &depths.fault { (alert(&format!("These counts are out of date: {fault}"))) }
        @if depths.summaries.is_empty() {
            p { "No queue in this vhost has a parking lot. For someone else's dead letters, start this with " code { "--dlq NAME" } "." }
        } @else {
            div.scrolls { table {
                thead { tr {
                    th { "Queue" } th.number { "Parked" } th { "Trend" }
                    @for name in ["Waiting", "Ready", "Unacked", "Consumers"] { th.number { (name) } }
                } }
                tbody { @for it in &depths.summaries { tr {
                    th scope="row" {
                        a href=(Place::of(&it.lot).url("list")) { (text(it.lot.name())) }
                        @if it.lot.is_foreign() { " " span.tag { "dead-letter queue" } }
                        @if let Some(trouble) = it.trouble() { " " span.tag.bad { (trouble) } }
                    }
                    td.number.quiet[it.parked == Some(0)] { b { (words::count(it.parked, "–")) } }
                    td.trend { (chart::trend(it)) }
                    @for count in [it.waiting, it.ready, it.unacked, it.consumers] {
                        td.number.quiet[count.unwrap_or(0) == 0] { (words::count(count, "–")) }
                    }
                } } }
            } }
        }
        @if !jobs.is_empty() {
            h2 { "Replays and purges" }
            ul { @for job in &jobs {
                li { a href=(job.url()) { (text(job.lot.name())) ": " (headline(job)) } }
            } }
        }
    };
    Page::new("All queues", None, content).reloading_after(is_live.then_some(LIVE_SECONDS))
}
