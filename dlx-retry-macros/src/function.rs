//! The function under the attribute.

use proc_macro2::TokenStream;
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Error, FnArg, Result, Safety, Signature, Type, Visibility};

/// The most arguments for which `dlx_retry::Handler` is implemented.
const MAX_ARGUMENTS: usize = 12;

pub(crate) struct Function {
    pub(crate) visibility: Visibility,
    pub(crate) signature: Signature,
}

impl Parse for Function {
    fn parse(input: ParseStream) -> Result<Self> {
        input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        let start = input.span();
        let signature: Signature = input
            .parse()
            .map_err(|_| Error::new(start, "#[dead_letter] goes on an `async fn`"))?;
        // The body is not parsed, so that a half-typed one still expands in the editor.
        input.parse::<TokenStream>()?;
        if let Some(receiver) = signature.receiver() {
            return Err(Error::new_spanned(
                receiver,
                "a handler cannot be a method; make it a free function, and take this value \
                 as `State<T>` after passing it to `.state(value)`",
            ));
        }
        Ok(Self {
            visibility,
            signature,
        })
    }
}

impl Function {
    pub(crate) fn argument_types(&self) -> impl Iterator<Item = &Type> {
        self.signature
            .inputs
            .iter()
            .filter_map(|input| match input {
                FnArg::Typed(argument) => Some(&*argument.ty),
                FnArg::Receiver(_) => None,
            })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let signature = &self.signature;
        if signature.asyncness.is_none() {
            return Err(Error::new_spanned(
                signature.fn_token,
                "a handler is async; write `async fn`",
            ));
        }
        if let Safety::Unsafe(keyword) = &signature.safety {
            return Err(Error::new_spanned(
                keyword,
                "a handler is a safe function; remove `unsafe`",
            ));
        }
        if !signature.generics.params.is_empty() {
            return Err(Error::new_spanned(
                &signature.generics,
                "#[dead_letter] cannot choose generic parameters; name the types, or call \
                 `Consumer::new(queue, policy, handler::<T>)`",
            ));
        }
        if let Some(extra) = signature.inputs.iter().nth(MAX_ARGUMENTS) {
            return Err(Error::new_spanned(
                extra,
                format!(
                    "a handler takes at most {MAX_ARGUMENTS} arguments; group some in one `State<T>`"
                ),
            ));
        }
        match self
            .argument_types()
            .find(|ty| matches!(ty, Type::Reference(_) | Type::ImplTrait(_)))
        {
            Some(ty) => Err(Error::new_spanned(
                ty,
                "this is not an extractor; take an owned `Message`, `Json<T>`, `Bytes`, `String` \
                 or `State<T>`",
            )),
            None => Ok(()),
        }
    }
}
