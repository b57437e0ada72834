//! One message with its history, and the form that edits its body.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::notices::alert;
use super::{Page, text};
use crate::ui::app::App;
use crate::ui::editing::json_fault;
use crate::ui::looks::{Look, Shown};
use crate::ui::place::Place;

pub(in crate::ui) fn message(app: &App, look: &Look, shown: &Shown) -> Page {
    let place = &look.place;
    let (title, (body_title, body)) = (format!("Message {}", shown.id), &shown.body);
    let content = html! {
        header {
            h1 { "Message " code { (shown.id) } }
            @if !app.is_read_only { div.actions {
                a.button.primary href=(place.url("replay")) { "Replay…" }
                a.button href=(place.url("purge")) { "Purge…" }
            } }
        }
        pre.error { (lines(shown.error.lines())) }
        div.columns {
            section { h2 { "History" } (pairs(&shown.history)) }
            section {
                h2 { "Properties" }
                @if shown.properties.is_empty() { p.quiet { "None." } }
                (pairs(&shown.properties))
            }
        }
        h2 { (body_title) }
        pre.body { (lines(body.iter().map(String::as_str))) }
        @match &shown.editable {
            _ if app.is_read_only => {}
            Ok(body) => details {
                summary { "Edit the body" }
                (editor(place, look.number, (&shown.queue, body), json_fault(body).is_none()))
            }
            Err(why) => p.quiet {
                "It cannot be edited here, because " (why) ". Export it with "
                code { "dlx list " (place.lot.argument()) " --bodies --id " (shown.id) }
                ", and send the edited file with " code { "dlx replay --from" } "."
            }
        }
    };
    Page::new(&title, Some(&place.lot), content)
}

/// Gives the operator's text back, to be mended.
pub(in crate::ui) fn bad_edit(place: &Place, look: u64, edit: (&str, &str), fault: &str) -> Page {
    let content = html! {
        h1 { "Edit the body" }
        (alert(&format!("The body was JSON, and this isn't: {fault}. Nothing was sent.")))
        (editor(place, look, edit, true))
    };
    Page::new("Edit the body", Some(&place.lot), content).with_status(StatusCode::BAD_REQUEST)
}

fn editor(place: &Place, look: u64, (to, body): (&str, &str), is_json: bool) -> Markup {
    html! {
        form method="post" action=(place.url("edit")) {
            input type="hidden" name="look" value=(look);
            @if is_json { input type="hidden" name="json"; }
            // A browser drops a line break that comes first, so this one keeps the body's own.
            label { "New body" textarea name="body" rows="12" spellcheck="false" { "\n" (body) } }
            div.fields {
                @if place.lot.is_foreign() { label { "To the queue" input name="to" value=(to) required; } }
                button.primary { "Replay with this body" }
            }
            p.quiet { "It is sent in place of the parked message, which is then removed." }
        }
    }
}

fn pairs(pairs: &[(String, String)]) -> Markup {
    html! { dl { @for (name, value) in pairs { dt { (text(name)) } dd { (lines(value.lines())) } } } }
}

/// Tabs are kept, for the sake of stack traces.
fn lines<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let shown = |line: &str| Vec::from_iter(line.split('\t').map(text)).join("\t");
    Vec::from_iter(lines.map(shown)).join("\n")
}
