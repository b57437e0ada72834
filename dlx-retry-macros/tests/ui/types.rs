use dlx_retry::dead_letter;

struct Order;

#[dead_letter]
async fn not_an_extractor(_: String, _order: Order) -> Result<(), String> {
    Ok(())
}

#[dead_letter]
async fn returns_nothing(_: String) {}

#[dead_letter]
async fn returns_a_value() -> Result<u32, String> {
    Ok(1)
}

#[dead_letter]
async fn returns_no_error() -> Result<(), Order> {
    Ok(())
}

fn main() {
    let _ = not_an_extractor::on("orders");
    let _ = returns_nothing::on("orders");
    let _ = returns_a_value::on("orders");
    let _ = returns_no_error::on("orders");
}
