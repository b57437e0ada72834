//! What the broker tests share.
