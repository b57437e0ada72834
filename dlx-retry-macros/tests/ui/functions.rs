use dlx_retry::dead_letter;

pub struct Payments;

impl Payments {
    #[dead_letter]
    pub async fn method(&self) -> Result<(), String> {
        Ok(())
    }
}

#[dead_letter]
fn not_async() -> Result<(), String> {
    Ok(())
}

#[dead_letter]
async fn generic<T>(_: T) -> Result<(), String> {
    Ok(())
}

#[dead_letter]
async fn borrowed(_: &str) -> Result<(), String> {
    Ok(())
}

#[dead_letter]
pub struct NotAFunction;

fn main() {
    let _ = not_async::on("orders");
    let _ = generic::on("orders");
    let _ = borrowed::on("orders");
}
