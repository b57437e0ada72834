//! After a change of wording, here or in rustc: `TRYBUILD=overwrite cargo test --test mistakes`.

#[test]
fn each_mistake_is_one_error_on_the_right_token() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
