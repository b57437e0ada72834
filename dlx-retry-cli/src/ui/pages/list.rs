//! One parking lot, or what a search finds in it: when, why, and each message.

use std::time::SystemTime;

use axum::http::StatusCode;
use maud::{Markup, html};

use super::notices::alert;
use super::{Page, chart, hidden_fields, text};
use crate::exit::Exit;
use crate::ui::app::App;
use crate::ui::listing::{Listing, PAGE_SIZE};
use crate::ui::place::Place;
use crate::words;
use crate::work::groups::Groups;
use crate::work::reading::{Coverage, HIDDEN};
use crate::work::summary::Summary;

const GROUPS_SHOWN: usize = 50;
/// Each field's key, its label and an example. The first few are always in sight.
const FIELDS: [(&str, &str, &str); 8] = [
    ("body", "Body has", ""),
    ("error", "Error has", ""),
    ("message-id", "Message id", ""),
    ("correlation-id", "Correlation id", ""),
    ("header", "Header", "tenant=acme"),
    ("routing-key", "Routing key", ""),
    ("since", "Since", "90m"),
    ("until", "Until", "2026-03-01T09:30Z"),
];
const IN_SIGHT: usize = 3;

pub(in crate::ui) fn list(
    app: &App,
    place: &Place,
    listing: &Listing,
    (coverage, read_at): (Coverage, SystemTime),
    summary: &Summary,
) -> Page {
    let (matched, now) = (listing.groups.total, SystemTime::now());
    let content = html! {
        header {
            div {
                h1 { (text(place.lot.name())) }
                p.quiet {
                    @if !place.filters.is_empty() { b { (words::number(matched)) } " of " }
                    (words::messages(coverage.parked)) " parked, read " (words::age(read_at, now)) " ago "
                    @if summary.change() != 0 { span.trend { (chart::trend(summary)) } }
                    @if let Some(trouble) = summary.trouble() { " " span.tag.bad { (trouble) } }
                }
            }
            div.actions {
                form method="post" action=(place.url("read-again")) { button { "Read again" } }
                @if matched > 0 && !app.is_read_only {
                    @let which = if place.filters.is_empty() { "all" } else { "these" };
                    a.button.primary href=(place.on_page(0).url("replay")) { "Replay " (which) "…" }
                    a.button href=(place.on_page(0).url("purge")) { "Purge " (which) "…" }
                }
            }
        }
        @if coverage.is_a_sample() {
            (alert(&format!("This covers only the first {}, as the reading ended early.", words::number(coverage.read))))
        }
        @if coverage.may_hide_messages { (alert(HIDDEN)) }
        (search(place))
        @if matched == 0 {
            p { @if place.filters.is_empty() { "Nothing is parked." } @else { "No message matches." } }
        } @else {
            h2 { "When they were parked" }
            (chart::timeline(&listing.timeline, place))
            h2 { "What went wrong" }
            (groups(&listing.groups, place, !app.is_read_only))
            @if let Some(note) = listing.groups.unreadable_note() { pre { (note) } }
            h2 { "Messages" }
            (lines(listing, place))
        }
    };
    Page::new(place.lot.name(), Some(&place.lot), content)
}

pub(in crate::ui) fn bad_search(place: &Place, exit: Exit) -> Page {
    let content = html! { h1 { (text(place.lot.name())) } (alert(&exit.message)) (search(place)) };
    Page::new(place.lot.name(), Some(&place.lot), content).with_status(StatusCode::BAD_REQUEST)
}

fn search(place: &Place) -> Markup {
    let field = |(key, label, example): &(&str, &str, &str)| {
        html! { label { (label) input name=(key) value=[place.value(key)] placeholder=(example); } }
    };
    let (first, more) = FIELDS.split_at(IN_SIGHT);
    html! {
        form role="search" action="list" {
            (hidden_fields(place, &FIELDS.map(|(key, ..)| key)))
            div.fields { @for it in first { (field(it)) } button { "Search" } }
            details open[more.iter().any(|(key, ..)| place.value(key).is_some())] {
                summary { "More filters" }
                div.fields { @for it in more { (field(it)) } }
            }
        }
        @if !place.filters.is_empty() {
            p { @for (key, value) in &place.filters {
                a.tag href=(place.without(key).url("list")) title="Remove this filter" {
                    (text(key)) ": " (text(value)) " ✕"
                }
                " "
            } }
        }
    }
}

pub(super) fn groups(all: &Groups, place: &Place, has_actions: bool) -> Markup {
    let (groups, now) = (all.largest(GROUPS_SHOWN), SystemTime::now());
    let others = all.total - groups.iter().map(|group| group.count).sum::<u64>();
    html! {
        div.scrolls { table.groups {
            thead { tr {
                th.number { "Count" } th { "Error" } th { "Reason" } th { "Age" }
                @if all.names_queues() { th { "Died in" } }
                @if has_actions { th { "Actions" } }
            } }
            tbody { @for group in groups { @let within = place.with("group", group.id()); tr {
                td.number { b { (words::number(group.count)) } }
                td.wide {
                    a href=(within.url("list")) { (text(&group.title())) }
                    @if !group.routes.is_empty() { " " span.tag { (text(&group.routes.to_string())) } }
                    @for (error, count) in group.different_errors() {
                        div.quiet { (words::number(count)) " × " (text(error)) }
                    }
                }
                td { (group.reasons()) }
                td { (group.ages(now)) }
                @if all.names_queues() { td { (text(&group.queues.to_string())) } }
                @if has_actions { td {
                    a href=(within.url("replay")) { "Replay…" } " " a href=(within.url("purge")) { "Purge…" }
                } }
            } } }
        } }
        @if others > 0 { p.quiet { "And " (words::messages(others)) " in other groups. A search narrows them." } }
    }
}

fn lines(listing: &Listing, place: &Place) -> Markup {
    let (pages, now) = (listing.groups.total.div_ceil(PAGE_SIZE), SystemTime::now());
    html! {
        div.scrolls { table.messages {
            thead { tr { th { "Id" } th { "Age" } th { "Routing key" } th { "Error" } } }
            tbody { @for line in &listing.lines { tr {
                td { a href=(Place::of(&place.lot).with("id", line.id).url("show")) { code { (line.id) } } }
                td { (line.parked_at.map_or("?".into(), |at| words::age(at, now))) }
                td { (text(&line.routing_key)) }
                td.wide { (line.error) }
            } } }
        } }
        @if pages > 1 || place.page > 0 {
            p.actions {
                @if place.page > 0 { a.button href=(place.on_page(place.page.min(pages) - 1).url("list")) { "Previous" } }
                span.quiet { "Page " (words::number(place.page.saturating_add(1))) " of " (words::number(pages)) }
                @if place.page < pages - 1 { a.button href=(place.on_page(place.page + 1).url("list")) { "Next" } }
            }
        }
    }
}
