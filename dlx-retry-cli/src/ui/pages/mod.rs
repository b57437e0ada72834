//! The pages. The templates escape all that is put in them, and [`text`] also shows control characters.

mod chart;
mod confirm;
mod list;
mod message;
mod notices;
mod overview;
mod progress;

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};

pub(super) use self::confirm::confirm;
pub(super) use self::list::{bad_search, list};
pub(super) use self::message::{bad_edit, message};
pub(super) use self::notices::{failed, out_of_date, read_only};
pub(super) use self::overview::overview;
pub(super) use self::progress::{job, waiting};
use super::place::Place;
use crate::words::safe as text;
use crate::work::lot::Lot;

pub(super) struct Page {
    status: StatusCode,
    title: String,
    /// For the links back.
    lot: Option<Lot>,
    /// The seconds after which it loads itself again.
    reloads_after: Option<u8>,
    content: Markup,
}

impl Page {
    fn new(title: &str, lot: Option<&Lot>, content: Markup) -> Self {
        Self {
            status: StatusCode::OK,
            title: text(title),
            lot: lot.cloned(),
            reloads_after: None,
            content,
        }
    }

    fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    fn reloading_after(self, reloads_after: Option<u8>) -> Self {
        Self {
            reloads_after,
            ..self
        }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if let Some(seconds) = self.reloads_after {
                        meta http-equiv="refresh" content=(seconds);
                    }
                    title { (self.title) " · dlx" }
                    link rel="stylesheet" href="style.css";
                }
                body {
                    nav aria-label="Where you are" {
                        b { "dlx" }
                        a href="./" { "All queues" }
                        @if let Some(lot) = &self.lot {
                            a href=(Place::of(lot).url("list")) { (text(lot.name())) }
                        }
                    }
                    main { (self.content) }
                }
            }
        };
        (self.status, Html(page.into_string())).into_response()
    }
}

/// The fields that a form has to send along to stay at this place, apart from those that it shows.
fn hidden_fields(place: &Place, shown: &[&str]) -> Markup {
    let (key, name) = place.lot_field();
    html! {
        input type="hidden" name=(key) value=(name);
        @for (key, value) in place.filters.iter().filter(|(key, _)| !shown.contains(&key.as_str())) {
            input type="hidden" name=(key) value=(value);
        }
    }
}
