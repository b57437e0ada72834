//! Pages that reload themselves until a reading, a replay or a purge has ended.
//!
//! Each reload puts the focus on the button that stops it, so that the keyboard can still reach that.

use maud::html;

use super::notices::alert;
use super::{Page, text};
use crate::ui::app::{App, lock};
use crate::ui::jobs::Job;
use crate::ui::looks::Look;
use crate::ui::place::Place;
use crate::words;
use crate::work::ending::{notes, part_of};

pub(in crate::ui) fn waiting(app: &App, look: &Look) -> Page {
    let (lot, bar) = (&look.place.lot, &look.progress.bar);
    let title = format!("Reading {}", lot.queue());
    let mut jobs = app.jobs.all().into_iter();
    let ahead = jobs.rfind(|job| job.lot == *lot && !job.ended.initialized());
    let content = html! {
        h1 { (text(&title)) }
        @match (bar.length().filter(|length| *length > 0), ahead) {
            (Some(length), _) => {
                progress value=(bar.position()) max=(length) aria-label="Read" {}
                p { (words::number(bar.position().min(length))) " of " (words::messages(length)) }
            }
            (None, Some(job)) => p { "This waits until another has ended: " a href=(job.url()) { (headline(&job)) } }
            (None, None) => p { "Waiting for the queue, or for an earlier reading of it." }
        }
        form method="post" action="stop-reading" {
            input type="hidden" name="look" value=(look.number);
            button autofocus { "Stop" }
        }
    };
    Page::new(&title, Some(lot), content).reloading_after(Some(1))
}

pub(in crate::ui) fn job(job: &Job) -> Page {
    let (has_ended, title) = (job.ended.initialized(), headline(job));
    let content = html! {
        h1 { (title) }
        progress value=(job.done()) max=(job.count) aria-label="Done" {}
        @for remark in lock(&job.remarks).iter() { (alert(remark)) }
        @if let Some(path) = job.saved_to.as_ref().map(|path| path.display().to_string()) {
            p {
                "Each is saved before it is deleted. This sends them again:"
            }
            pre { "dlx replay " (job.lot.argument()) " --from " (words::shell(&path)) }
        }
        @if has_ended {
            p { a.button.primary autofocus href=(Place::of(&job.lot).url("list")) { "Back to " (text(job.lot.name())) } }
        } @else if job.progress.stop.is_cancelled() {
            p { "Finishing the messages under way." }
        } @else {
            @for note in notes(&lock(&job.latest)) { p { (note) } }
            form method="post" action=(job.url()) { button.danger autofocus { "Stop" } }
            p.quiet { "It goes on if you close this page." }
        }
    };
    Page::new(&title, Some(&job.lot), content).reloading_after((!has_ended).then_some(1))
}

pub(super) fn headline(job: &Job) -> String {
    let verb = match (job.is_purge, job.ended.initialized()) {
        (true, true) => "Purged",
        (true, false) => "Purging:",
        (false, true) => "Replayed",
        (false, false) => "Replaying:",
    };
    format!("{verb} {}", part_of(job.done(), job.count))
}
