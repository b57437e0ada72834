//! Shows what a replay or a purge has counted, and asks.

use maud::{Markup, html};

use super::list::groups;
use super::{Page, hidden_fields, text};
use crate::ui::looks::{Look, Purpose};
use crate::ui::place::Place;
use crate::words;
use crate::work::choice::{Choice, destinations};

pub(in crate::ui) fn confirm(look: &Look, choice: &Choice) -> Page {
    let (place, count) = (&look.place, words::messages(choice.count()));
    let is_replay = look.purpose == Purpose::Replay;
    let title = match (choice.count(), is_replay) {
        (0, _) => format!("There is nothing to {}", look.purpose.path()),
        (_, true) => {
            let parts = choice.parts.iter().map(|(way, part)| (way, part.len()));
            format!("Replay {count} to {}?", destinations(parts))
        }
        (_, false) => format!("Purge {count} from {}?", place.lot.queue()),
    };
    let content = html! {
        h1 { (text(&title)) }
        @if choice.count() > 0 {
            p.quiet { "Only these are taken, and none that is parked from now on." }
            (groups(&choice.groups, place, false))
            form.card method="post" action=(look.purpose.path()) {
                input type="hidden" name="look" value=(look.number);
                @if is_replay { (replay_fields()) } @else { (purge_fields()) }
                div.actions {
                    @if is_replay { button.primary { "Replay " (count) } }
                    @else { button.danger { "Purge " (count) } }
                    a.button href=(Place::of(&place.lot).url("list")) { "Cancel" }
                }
            }
            @if is_replay && place.lot.is_foreign() { (other_queue(place)) }
        }
    };
    Page::new(&title, Some(&place.lot), content)
}

pub(super) fn other_queue(place: &Place) -> Markup {
    html! {
        form.fields action="replay" {
            (hidden_fields(place, &[]))
            label { "Send them all to this queue instead" input name="to" value=[&place.to]; }
            button { "Count again" }
        }
    }
}

fn replay_fields() -> Markup {
    html! {
        div.fields {
            label { "Messages a second" input name="rate" placeholder="as fast as is safe"; }
        }
        label.choice { input type="checkbox" name="keep-going"; "Go on even if they are being parked again" }
    }
}

fn purge_fields() -> Markup {
    html! {
        label.choice {
            input type="radio" name="export" value="yes" checked;
            span { "Export them first, to a new file in the folder where " code { "dlx ui" } " runs" }
        }
        label.choice { input type="radio" name="export" value="no"; "Delete them for good" }
    }
}
