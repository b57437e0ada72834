//! The `#[dead_letter]` attribute. Use it through `dlx-retry`, which documents it.

mod expand;
mod function;
mod settings;

use proc_macro::TokenStream;

use crate::function::Function;
use crate::settings::Settings;

#[proc_macro_attribute]
pub fn dead_letter(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut output = proc_macro2::TokenStream::from(item.clone());
    // The function is always emitted, and its type wherever one can stand, so that a mistake
    // here is one error and not one more at every use.
    output.extend(match syn::parse::<Function>(item) {
        Err(error) => error.into_compile_error(),
        Ok(function) => match function
            .validate()
            .and_then(|()| syn::parse::<Settings>(arguments))
        {
            Ok(settings) => expand::companion(&function, &settings),
            Err(error) => expand::fallback(&function, error),
        },
    });
    output.into()
}
