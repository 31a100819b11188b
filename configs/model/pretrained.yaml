# Each text or image goes through a backbone, and a head takes those features with any other columns.
_target_: trainkit.models.Pretrained
image: facebook/dinov2-small                  # a name on Hugging Face's hub, or a folder
text: sentence-transformers/all-MiniLM-L6-v2
finetune: false     # true trains the backbone too, at a lower rate
hidden: [256]
dropout: null       # null: 0.3, or 0.1 for a quantity
embedding: 16
features: 4
out_features: null
