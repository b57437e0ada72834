//! Pages that only say why something was not done.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::confirm::other_queue;
use super::{Page, text};
use crate::exit::{Code, Exit};
use crate::ui::looks::{Look, Purpose};

impl From<Exit> for Page {
    fn from(exit: Exit) -> Self {
        let content = html! { h1 { "That didn't work" } (alert(&exit.message)) };
        Self::new("Error", None, content).with_status(status_of(&exit))
    }
}

pub(in crate::ui) fn failed(look: &Look, exit: &Exit) -> Page {
    let place = &look.place;
    let title = if exit.code == Code::Unfinished {
        "Stopped"
    } else {
        "That didn't work"
    };
    let content = html! {
        h1 { (title) }
        (alert(&exit.message))
        @if look.purpose == Purpose::Replay && place.lot.is_foreign() { (other_queue(place)) }
        p { a.button href=(place.url(look.purpose.path())) { "Try again" } }
    };
    Page::new(title, Some(&place.lot), content).with_status(status_of(exit))
}

pub(in crate::ui) fn out_of_date() -> Page {
    let content = html! {
        h1 { "That count is out of date" }
        p { "It has been used already, or the queue has changed since. This request did nothing." }
        p { a href="./" { "All queues" } " lists the replays and purges so far." }
    };
    Page::new("Out of date", None, content).with_status(StatusCode::CONFLICT)
}

pub(in crate::ui) fn read_only() -> Page {
    let content = html! {
        h1 { "Read-only" }
        p { "This was started with " code { "--read-only" } ", so it changes nothing." }
    };
    Page::new("Read-only", None, content).with_status(StatusCode::FORBIDDEN)
}

pub(super) fn alert(message: &str) -> Markup {
    html! { p.alert role="alert" { (text(message)) } }
}

fn status_of(exit: &Exit) -> StatusCode {
    match exit.code {
        Code::Usage => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Busy | Code::Unfinished => StatusCode::CONFLICT,
        _ => StatusCode::BAD_GATEWAY,
    }
}
