# Each text or image goes through a backbone, and a head takes those features with any other columns.
_target_: trainkit.models.Pretrained
image: facebook/dinov2-small                  # a name on Hugging Face's hub, or a folder
text: sentence-transformers/all-MiniLM-L6-v2
finetune: false     # true trains the backbone too, at a lower rate
hidden: null        # null: one layer of 256, or of 512 for multi-label
dropout: null       # null: by the target, and more where texts or images are the only inputs
embedding: 16
features: 4
out_features: null
